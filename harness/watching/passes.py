"""Follow forward passes and losses, up to the backward pass that makes them a micro-batch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..tracing.ops import leaves
from ..tracing.wrappers import unwrapped
from .record import Lookup, Loss, Validation
from .samples import is_plain, users_line

SIGNATURES = {name: inspect.signature(getattr(F, name)) for name in ("cross_entropy", "nll_loss")}
# Steps of the graph through which a sum of losses stays a sum.
LINEAR = "AddBackward", "MulBackward", "DivBackward", "ToCopyBackward", "CloneBackward"
DROPOUTS = nn.Dropout, nn.MultiheadAttention
MOST_VALIDATIONS = 100


@dataclass
class Call:
    """Of a module with weights, from outside any other."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    autocast: dict[str, Any]


@dataclass
class Passes:
    """What has happened since the last backward pass."""

    validations: list[Validation]
    calls: list[Call] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)
    losses: dict[Any, Loss] = field(default_factory=dict)  # by their node in the graph
    depth: int = 0
    evaluations: int = 0  # calls in eval mode and without gradients, since the run began
    drops: bool = False  # in the latest call
    projected: tuple[int, torch.Size] | None = None  # the address and shape of the latest linear layer's result

    def entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not self.depth and next(module.parameters(), None) is not None:
            self.drops = False
            self.evaluations += not (module.training or torch.is_grad_enabled())
        self.depth += 1
        if isinstance(module, DROPOUTS):
            self.drops |= module.training and (module.p if isinstance(module, nn.Dropout) else module.dropout) > 0
        elif isinstance(module, nn.Embedding) and torch.is_grad_enabled() and args and args[0].ndim == 2:
            self.lookups.append(Lookup(args[0].to("cpu", copy=True), module.num_embeddings, len(self.lookups)))

    def leaving(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        self.depth = max(self.depth - 1, 0)
        if isinstance(module, nn.Linear) and isinstance(result, Tensor) and is_plain(result) and result.requires_grad:
            self.projected = result.data_ptr(), result.shape
        weight = None if self.depth else next(module.parameters(), None)
        if weight is not None and any(each.requires_grad for each in leaves(result)):
            device = weight.device.type
            autocast = {"dtype": torch.get_autocast_dtype(device), "enabled": torch.is_autocast_enabled(device)}
            self.calls.append(Call(unwrapped(module), args, kwargs, autocast | {"device_type": device}))

    def scoring(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor) -> None:
        bound = SIGNATURES[name].bind(*args, **kwargs)
        bound.apply_defaults()
        scores, targets, reduction = map(bound.arguments.get, ("input", "target", "reduction"))
        assert isinstance(scores, Tensor) and isinstance(targets, Tensor)
        if not torch.is_grad_enabled() and reduction != "none" and len(self.validations) < MOST_VALIDATIONS:
            given = self._given(name, scores) if scores.ndim == 2 and is_plain(scores) else ""
            self.validations.append(Validation(users_line(), self.drops, given))
        if not result.requires_grad or targets.is_floating_point() or scores.ndim < 2 or not is_plain(scores):
            return
        targets, given = targets.to("cpu", copy=True), self._given(name, scores.detach())
        counted, value = targets.ne(bound.arguments["ignore_index"]).flatten(), float(result.detach().sum())
        loss = Loss(users_line(), targets, counted, scores.shape[1], str(reduction), value, given, [*self.lookups])
        self.losses[result.grad_fn] = loss
        result.register_hook(partial(_weighed, loss, bound.arguments["weight"] is None))

    def _given(self, name: str, scores: Tensor) -> str:
        rows = scores.movedim(1, -1)[:8].flatten(0, -2)[:64].float()
        if rows.shape[1] > 1 and rows.min() >= 0 and torch.allclose(rows.sum(1), rows.new_ones(()), atol=2e-2):
            return "probabilities"
        if name == "nll_loss" and rows.max() > 1e-3:
            return "scores that are no log-probabilities"
        if scores.ndim == 3 and scores.is_contiguous() and 1 < scores.shape[2] != scores.shape[1]:
            was_turned = self.projected == (scores.data_ptr(), scores.mT.shape)
            return "logits whose axes were exchanged by a reshape" if was_turned else ""
        return ""

    def is_only_losses(self, root: Tensor) -> bool:
        """Whether all that has a gradient in a sum is the losses that were seen."""
        waiting = [root.grad_fn]
        while waiting:
            if (node := waiting.pop()) and node not in self.losses:
                if not node.name().startswith(LINEAR):
                    return False
                earlier = [each for each, _ in node.next_functions if each]
                if len(earlier) > 1 and not node.name().startswith("AddBackward"):
                    return False
                waiting += earlier
        return bool(self.losses)

    def clear(self) -> None:
        self.calls, self.lookups, self.losses, self.depth = [], [], {}, 0


def _weighed(loss: Loss, is_unweighted: bool, gradient: Tensor) -> None:
    """Called by the backward pass, with how much the loss counts in the whole."""
    weights = gradient.detach().double().flatten().cpu()
    if loss.reduction == "none":
        loss.counted = loss.counted & (weights != 0)
        weights = weights[loss.counted]
    else:
        loss.share = float(weights[0]) * loss.value
        weights = weights / (max(loss.count, 1) if loss.reduction == "mean" else 1)
    if is_unweighted and loss.count and weights.min() > 0.999 * weights.max() > 0:
        loss.weight = float(weights[0])


def observed(function: Callable[..., Tensor], note: Callable[..., None]) -> Callable[..., Tensor]:
    """A loss function that tells of each call. Compiled code gets the function as it is."""

    def loss(*args: Any, **kwargs: Any) -> Tensor:
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling():
            note(function.__name__, args, kwargs, result)
        return result

    return loss

"""Follow what becomes of the gradients of one optimizer's parameters, on a few of them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..tracing.borrow import HALVES
from .samples import digest, is_plain, sample

SENTINELS = 6


@dataclass
class Held:
    """One optimizer's parameters."""

    optimizer: Optimizer
    number: int
    is_spent: bool = False  # whether the gradients hold some that a step has used
    left: list[Tensor] = field(default_factory=list)  # samples of the sentinels, as the last step left them
    evaluations: int = 0  # that had been made by then

    @property
    def parameters(self) -> list[Tensor]:
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    @property
    def sentinels(self) -> list[Tensor]:
        return few_of([each for each in self.parameters if each.requires_grad and is_plain(each)])

    def gradient_norm(self) -> float:
        gradients = [each.grad for each in self.parameters if each.grad is not None and is_plain(each.grad)]
        return float(torch.nn.utils.get_total_norm(gradients))

    def moments(self) -> str:
        state = (self.optimizer.state.get(each, {}) for each in self.sentinels)
        return digest(value for own in state for value in own.values() if isinstance(value, Tensor))

    def drift(self) -> float:
        now = [*map(sample, self.sentinels)]
        is_comparable = [each.shape for each in now] == [each.shape for each in self.left]  # some may be frozen since
        return _distance(self.left, now) if is_comparable else 0.0

    def rate(self) -> float:
        return max(float(group.get("lr") or 0) for group in self.optimizer.param_groups)


def few_of(parameters: list[Tensor]) -> list[Tensor]:
    return parameters[:: len(parameters) // SENTINELS + 1]


def size_of_gradients(parameters: list[Tensor]) -> float:
    gradients = (each.grad for each in parameters if each.grad is not None and is_plain(each.grad))
    return sum(float(sample(each).double().abs().sum()) for each in gradients)


def movement(parameters: list[Tensor], before: list[Tensor]) -> tuple[float, float]:
    """The update's size relative to the weights, and the share of them that half precision has kept in place."""
    after = [*map(sample, parameters)]
    stayed = [
        (then == now)[sample(each.grad) != 0]
        for each, then, now in zip(parameters, before, after, strict=True)
        if each.dtype in HALVES and each.grad is not None and is_plain(each.grad)
    ]
    share = float(torch.cat(stayed).float().mean().nan_to_num()) if stayed else 0.0
    return _distance(before, after), share


def _distance(before: list[Tensor], after: list[Tensor]) -> float:
    old, new = (torch.cat([torch.zeros(0), *(each.float() for each in side)]) for side in (before, after))
    return float(((new - old).norm() / old.norm()).nan_to_num(0, 0))

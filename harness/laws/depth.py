"""Confirm that the layers which were kept stand for those which were left out.

The whole model runs once. Then each kept layer, in its own place, must turn what the others got into what they gave.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..calling.convention import Convention
from ..core.case import Case, Sizes, future
from ..core.compare import EXACT, difference
from ..tracing.borrow import Borrowed, training
from ..tracing.depth import Unlike, diverted
from ..tracing.ops import REFUSALS, leaves, mapped
from ..tracing.steady import Steady

WORK = 5 * 10**9  # of the long call: its positions times the weights that were left out

Forward = Callable[..., Any]


def confirm_depth(borrowed: Borrowed, convention: Convention, lengths: Sequence[int]) -> None:
    """Plainly, under every mask, in training and at the first of the `lengths` that runs. Raises `Unlike`."""
    if not borrowed.stacks:
        return

    def confirm(case: Case, in_training: bool = False) -> bool:
        return _Depth(borrowed, convention, case, in_training).confirm()

    plain, most = convention.case(), WORK // max(sum(each.numel() for each in borrowed.left_out), 1)
    if not confirm(plain):
        raise Unlike
    confirm(_masked(convention, plain))
    confirm(plain, in_training=True)
    for length in (each for each in lengths if each <= most):
        if confirm(convention.case(0, Sizes(1, length, length))):
            break
    borrowed.reset()


def _masked(convention: Convention, case: Case) -> Case:
    case = convention.with_every_mask(case)
    streams = {*case.padding, *convention.pad_ids}
    last = {s: torch.arange(case.sizes.of(s)).expand(len(case.x), -1) == case.sizes.of(s) - 1 for s in streams}
    return case.with_masks(last, {site: future(len(mask), mask.size(1), 2) for site, mask in case.pairs.items()})


@dataclass(frozen=True)
class _Passage:
    given: Tensor
    result: Any
    with_gradients: bool


@dataclass
class _Depth:
    borrowed: Borrowed
    convention: Convention
    case: Case
    in_training: bool
    passages: dict[nn.Module, _Passage] = field(default_factory=dict)
    results: dict[nn.Module, Tensor] = field(default_factory=dict)  # the tensors themselves
    confirmed: set[nn.Module] = field(default_factory=set)

    def confirm(self) -> bool:
        """Whether the model takes this call at all."""
        with self.borrowed.at_full_depth():
            whole = self._output(self._noted)
        if whole is None and self._output(lambda _, own, args, kwargs: own(*args, **kwargs)) is None:
            return False
        short = self._output(self._stood_for)
        if whole is None or short is None or not _same(short, whole) or self.confirmed != {*self._layers}:
            raise Unlike
        return True

    @property
    def _layers(self) -> list[nn.Module]:
        return [layer for stack in self.borrowed.stacks for layer in stack.layers.values()]

    def _output(self, instead: Callable[..., Any]) -> Tensor | None:
        self.borrowed.reset()
        mode = training(self.borrowed) if self.in_training else torch.no_grad()
        with contextlib.suppress(*REFUSALS), mode, diverted(self._layers, instead), Steady():
            return self.convention(self.case.map_inputs(torch.clone))
        return None

    def _noted(self, layer: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        given, layers = _first((args, kwargs)), self._stack_of(layer)[0]
        for earlier in layers[: layers.index(layer)][-1:]:
            if given is not self.results.get(earlier) or not _same(given, _first(self.passages[earlier].result)):
                raise Unlike
        if layer in self.passages:
            raise Unlike
        before, result = given.detach().clone(), _seeded(forward, args, kwargs)
        self.passages[layer] = _Passage(before, _copied(result), torch.is_grad_enabled())
        self.results[layer] = _first(result)
        return result

    def _stood_for(self, layer: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        """The last kept layer hands on what the last of all gave."""
        given, (layers, like) = _first((args, kwargs)), self._stack_of(layer)
        if not _same(given, self.passages[layer].given):
            raise Unlike
        for other in (each for each, kept in zip(layers, like, strict=True) if layers[kept] is layer):
            passage, tensors = self.passages[other], {id(each): each for each in leaves((args, kwargs))}
            own = copy.deepcopy((args, kwargs), tensors | {id(given): passage.given.clone()})  # a cache stays empty
            is_alike = _same(_first(_seeded(forward, *own)), _first(passage.result))
            self.confirmed |= {other} if is_alike and passage.with_gradients == torch.is_grad_enabled() else set()
        return _copied(self.passages[layers[-1] if layer is layers[max(like)] else layer].result)

    def _stack_of(self, layer: nn.Module) -> tuple[list[nn.Module], tuple[int, ...]]:
        stack = next(each for each in self.borrowed.stacks if layer in each.layers.values())
        return [*stack.layers.values()], stack.like


def _seeded(forward: Forward, args: Any, kwargs: Any) -> Any:
    torch.default_generator.manual_seed(0)
    return forward(*args, **kwargs)


def _first(value: Any) -> Tensor:
    found: Tensor = next(each for each in leaves(value) if each.is_floating_point())
    return found


def _copied(result: Any) -> Any:
    return mapped(result, Tensor, lambda each: each.detach().clone())


def _same(one: Tensor, other: Tensor) -> bool:
    return difference(one.nan_to_num(), other.nan_to_num()) <= EXACT

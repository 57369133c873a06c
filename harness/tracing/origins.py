"""Measure which entries of its input each entry of a function's result comes from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.compare import difference
from .graph import Node, between, rerun
from .ops import REARRANGES


@dataclass(frozen=True)
class Origins:
    """Each entry of the result is a weighted sum of at most two of the input. The last axis holds those two."""

    index: Tensor  # the lower first; the same twice where there is one, and -1 where there is none
    factor: Tensor

    @property
    def mixes(self) -> bool:
        return bool((self.index[..., 0] != self.index[..., 1]).any())

    def __getitem__(self, where: object) -> "Origins":
        return Origins(self.index[where], self.factor[where])  # type: ignore[index]


def origins_of(function: Callable[[Tensor], Tensor], size: int) -> Origins | None:
    """Of a function between vectors, apart from what it adds. None if it is not linear, or mixes more than two."""
    generator = torch.Generator().manual_seed(0)
    values = 1 + torch.rand(size, generator=generator)
    trial = torch.randn(size, generator=generator) * 1e3
    offset = function(torch.zeros(size))
    expected = function(trial) - offset
    for measure in _single, _double:
        found = measure(function, values, offset)
        in_range = bool((found.index < size).all())
        if in_range and difference((trial[found.index] * found.factor).sum(-1), expected) < 1e-9:
            return found
    return None


def _single(function: Callable[[Tensor], Tensor], values: Tensor, offset: Tensor) -> Origins:
    factor = function(torch.ones_like(values)) - offset
    number = (function(torch.arange(1.0, len(values) + 1)) - offset) / factor
    index = number.nan_to_num(0, 0, 0).round().clamp(0, len(values) + 1).long() - 1
    return Origins(torch.stack([index, index], -1), torch.stack([factor, torch.zeros_like(factor)], -1))


def _double(function: Callable[[Tensor], Tensor], values: Tensor, offset: Tensor) -> Origins:
    """One call for each bit of an index, with only those entries switched on whose index has that bit.

    A result is then one of four numbers: that of neither origin, of both, of one, or of the other.
    """
    both, number = function(values), torch.arange(len(values))
    one = torch.full_like(both, torch.nan)
    index = torch.zeros(len(both), 2, dtype=torch.long)
    for bit in range(len(values).bit_length()):
        result = function(values * (number >> bit & 1))
        partial = (result != offset) & (result != both)
        one = torch.where(partial & one.isnan(), result, one)
        index[:, 0] += ((result == both) | (result == one)) * 2**bit
        index[:, 1] += ((result == both) | (partial & (result != one))) * 2**bit
    one = torch.where(one.isnan(), both, one)
    index = index.masked_fill((both == offset)[:, None], -1)
    factor = torch.stack([one - offset, both - one], -1) / values[index.clamp(max=len(values) - 1)]
    index, order = index.sort(stable=True)
    return Origins(index, factor.gather(-1, order))


def carried(labels: Mapping[Node, Tensor], ends: Sequence[Node]) -> list[Tensor] | None:
    """Where labelled entries stand later on: they move with every rearrangement, and stay put under arithmetic.

    Labels are positive floats, and whatever joins them on the way gets 0.
    """
    found = dict(labels)
    for node in between(labels, ends):
        labelled = [parent for parent in node.parents if parent in found]
        if not (labelled and node.is_real):
            continue
        if node.op in REARRANGES:
            others = {each: torch.zeros_like(each.value) for each in node.parents if each.is_real}
            found[node] = rerun(node, others | {each: found[each] for each in labelled})
        elif alike := [parent for parent in labelled if parent.size == node.size]:
            found[node] = found[alike[0]].reshape(node.value.shape)
    return [found[end] for end in ends] if all(end in found for end in ends) else None

"""The buffers of a state dict. Some are learnt, like running statistics, and others are tables that code computes."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..tracing.borrow import training
from ..tracing.ops import REFUSALS
from ..tracing.steady import Steady
from .side import Side


@dataclass(frozen=True)
class Buffers:
    real: Mapping[str, Tensor]
    learnt: list[str]  # those that a call in training mode changes


def buffers_of(side: Side) -> Buffers:
    borrowed = side.borrowed
    borrowed.reset()
    stored, originals = borrowed.module.state_dict().keys() - side.weights.keys(), borrowed.attributes.originals
    copies = {name: each for name, each in borrowed.module.named_buffers() if name in stored and each in originals}
    real, learnt = {name: originals[each] for name, each in copies.items()}, []
    with contextlib.suppress(*REFUSALS), training(borrowed), torch.no_grad(), Steady():
        if real:
            side.convention(side.convention.case())
            learnt = [name for name in real if not same(borrowed.module.get_buffer(name), real[name])]
    return Buffers(real, learnt)


def counterparts(theirs: Buffers, ours: Buffers, tables: bool) -> dict[str, str]:
    """Their name by ours. Learnt buffers go by name or else in order, and any `tables` by name."""
    alike = [name for name in ours.real if name in theirs.real and ours.real[name].shape == theirs.real[name].shape]
    found = {name: name for name in alike if tables or name in (*ours.learnt, *theirs.learnt)}
    left = [[name for name in each.learnt if name not in found] for each in (ours, theirs)]
    if [ours.real[name].shape for name in left[0]] == [theirs.real[name].shape for name in left[1]]:
        found |= dict(zip(*left, strict=True))
    return found


def lend(side: Side, values: Mapping[Tensor, Tensor]) -> None:
    """The borrowed module computes with other values, given by the real buffer that they stand in for."""
    originals = side.borrowed.attributes.originals
    for copy, real in list(originals.items()):
        if real in values:
            originals[copy] = values[real]
            copy.copy_(values[real].cpu())
    side.borrowed.reset()


def same(one: Tensor, other: Tensor) -> bool:
    """But for the rounding of the first one's dtype."""
    return one.shape == other.shape and torch.allclose(one.cpu(), other.cpu().to(one.dtype), 0, 0, equal_nan=True)

"""A layer over two streams is an ordinary layer over one, if the other has no positions. Call it like that."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..tracing.interceptor import Interceptor, Op
from ..tracing.ops import leaves, mapped
from .search import by_name

CUTS = "getitem", "split", "split_with_sizes", "tensor_split", "narrow"


@dataclass(frozen=True)
class Stream:
    """One of two inputs [batch, length, width] that a layer joins."""

    own: Tensor
    other: Tensor
    is_first: bool  # where they are joined

    def alone(self, layer: nn.Module, given: tuple[Any, Any]) -> tuple[Any, Any]:
        """The call with this stream named first, and with nothing left of the other's positions."""
        ordered = sorted(by_name(layer, given).items(), key=lambda item: item[1] is not self.own)
        return (), mapped(dict(ordered), Tensor, self._narrowed)

    def without_positions(self, given: tuple[Any, Any]) -> tuple[Any, Any]:
        """The call in which each table gives all positions its first entry."""
        lengths = self.own.size(1), self.other.size(1), self.own.size(1) + self.other.size(1)

        def flat(x: Tensor) -> Tensor:
            is_table = (x.is_floating_point() or x.is_complex()) and x is not self.own and x is not self.other
            for axis in (axis for axis in range(x.ndim - 1) if is_table and x.size(axis) in lengths):
                x = x.narrow(axis, 0, 1).expand_as(x).clone()
            return x

        args, kwargs = mapped(given, Tensor, flat)
        return args, kwargs

    def _narrowed(self, x: Tensor) -> Tensor:
        """A table or a mask may have entries for the other stream, or for both."""
        own, other = self.own.size(1), self.other.size(1)
        if x is self.other:
            return x[:, :0]
        for axis in range(x.ndim - (x.is_floating_point() or x.is_complex())) if x is not self.own else ():
            if x.size(axis) == own + other:
                x = x.narrow(axis, 0 if self.is_first else other, own)
            elif x.size(axis) == other != own:
                x = x.narrow(axis, 0, 0)
        return x


class Emptiness(Interceptor):
    """Joining nothing to a tensor, and cutting nothing off it, leaves that tensor."""

    def answer(self, op: Op) -> Any:
        x, *more = [each for each in leaves((op.args, op.kwargs)) if each.numel()] or [None]
        if op.name in ("cat", "concat", "concatenate") and x is not None and not more:
            return x
        if op.name in ("view", "reshape") and x is None:
            return op.args[0].reshape(_shape_without_entries(op))
        if op.name in CUTS and x is op.args[0] and x.is_floating_point() and not more:
            numbers = torch.arange(x.numel(), dtype=x.dtype).view(x.shape)  # a cut of `x` would stay in the trace
            pieces = op.function(numbers, *op.args[1:], **op.kwargs)
            if all(not each.numel() or each.equal(numbers) for each in leaves(pieces)):
                return mapped(pieces, Tensor, lambda each: x if each.numel() else each)
        return op.run()


def _shape_without_entries(op: Op) -> list[int]:
    """torch cannot work out a size of -1 there."""
    sizes = [*leaves((op.args[1:], op.kwargs), int)]
    held, asked = (math.prod(size for size in each if size > 0) for each in (op.args[0].shape, sizes))
    return [size if size >= 0 else held // asked if 0 in sizes else 0 for size in sizes]


def with_an_empty_stream(layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with Emptiness():
        return forward(*args, **kwargs)

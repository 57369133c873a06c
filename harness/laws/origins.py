"""Follow, through one pass, where each tensor's values come from and where they were rounded to half precision."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..core.causes import Place
from ..tracing.borrow import HALVES
from ..tracing.interceptor import Interceptor, Op, in_place
from ..tracing.ops import here, leaves

DRAWS = ("rand", "normal", "uniform", "bernoulli", "multinomial")


@dataclass(frozen=True)
class Rounding:
    dtype: torch.dtype
    place: Place


@dataclass(frozen=True)
class Origin:
    is_data: bool = False  # it depends on a weight, a float input or chance, and so is no mere position
    rounding: Rounding | None = None  # the first, on the way to something that is not data


class Origins(Interceptor):
    """Origins go by memory, so that a write through a view reaches every other view."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        super().__init__()
        self.paths = paths
        self.known: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self.met_leftover = False  # a float64 tensor from outside the pass, such as our own passes leave in a cache
        self.refusal: Exception | None = None  # the last that torch raised
        self.failed_in_autocast = False

    def admit(self, tensors: Iterable[Tensor], is_data: bool) -> None:
        for tensor in tensors:
            self.known[_memory(tensor)] = Origin(is_data)

    def of(self, tensor: Tensor) -> Origin:
        return self.known.get(_memory(tensor), Origin())

    def answer(self, op: Op) -> Any:
        operands = list(leaves((op.args, op.kwargs)))
        self.met_leftover |= any(map(self._is_leftover, operands))
        try:
            result = op.run()
        except Exception as error:
            self.refusal = error
            self.failed_in_autocast = _autocast_depth() > 1  # the first level is ours, and turns it off
            raise
        written = operands[:1] if in_place(op.function) else list(leaves(op.kwargs.get("out")))
        given = [_memory(each) for each in operands]
        made = [each for each in leaves(result) if _memory(each) not in given]
        for tensor in (*written, *made):
            self.known[_memory(tensor)] = self._origin(op.name, operands, tensor)
        return result

    def _origin(self, op: str, operands: list[Tensor], result: Tensor) -> Origin:
        if op.endswith("_like") or op.startswith("new"):
            operands = operands[1:]
        elif op.endswith("_as") or op == "to":  # the other tensor lends only its shape or type
            operands = operands[:1]
        parents = [self.of(each) for each in operands]
        if op.startswith(DRAWS) or any(parent.is_data for parent in parents):
            return Origin(is_data=True)
        rounding = next((parent.rounding for parent in parents if parent.rounding), None)
        if rounding is None and result.dtype in HALVES:
            rounding = Rounding(result.dtype, here(self.paths))
        return Origin(rounding=rounding)

    def _is_leftover(self, tensor: Tensor) -> bool:
        if tensor.dtype not in (torch.float64, torch.complex128) or (memory := _memory(tensor)) in self.known:
            return False
        return memory is Tensor or memory.resizable()  # what comes straight from numpy is not, and is the user's own


def _memory(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except RuntimeError:  # sparse tensors and those inside vmap show none, and are all taken as one
        return Tensor


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()

"""Positions, and the angles made of them, must not pass through half precision: bfloat16 cannot tell 256 from 257."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..calling.convention import Convention
from ..core.case import Sizes
from ..core.causes import Cause, Finding, Place
from ..tracing.borrow import Borrowed
from ..tracing.interceptor import Op
from ..tracing.ops import here, leaves
from .origins import Origins, Rounding
from .own_dtype import dtype_name, run_as_it_came

POSITIONS = Cause(
    "positions.low-precision",
    "Positions or their angles are computed in low precision, in {float16 or bfloat16}.",
    "They should stay integers or float32 until the table is made, or far positions get wrong rows.",
    "Count positions in integers, compute the table in float32, and cast only the result.",
)
ROTARY_PRECISION = Cause(
    "rotary.low-precision",
    "Rotary positions or angles are computed in low precision, in {float16 or bfloat16}.",
    "Positions, frequencies and their product need float32. Only the cosines and sines may be rounded.",
    "Compute the angles in float32, and keep the frequencies out of the model's cast.",
    at=("mul",),
    local=True,
)
TOLERANCE = 0.05  # radians; at 500 positions float32 loses 1e-4, float16 0.1 and bfloat16 more than 1
ANGLE_AT = {"cos": 0, "sin": 0, "polar": 1}  # which operand
GATHERS = {"getitem", "embedding", "index_select", "gather", "take_along_dim"}
PRODUCTS = {"mul", "matmul", "einsum", "addcmul"}

Site = tuple[Place, str]


class Angles(Origins):
    """Keeps the first angles or indices at each site: wherever they were rounded, or else at the `wanted` sites."""

    def __init__(self, paths: Mapping[int, str], wanted: Collection[Site] = ()) -> None:
        super().__init__(paths)
        self.wanted = wanted
        self.values: dict[Site, Tensor] = {}
        self.roundings: dict[Site, Rounding] = {}
        self.turning: set[Rounding | None] = set()  # those whose results multiply data, as a rotation's do

    def answer(self, op: Op) -> Any:
        operands = list(leaves((op.args, op.kwargs)))
        if op.name in PRODUCTS and any(self.of(each).is_data for each in operands):
            self.turning |= {self.of(each).rounding for each in operands}
        for tensor in _positional(op.name, operands):
            origin = self.of(tensor)
            if origin.is_data or not (origin.rounding or self.wanted):
                continue
            site = here(self.paths), op.name
            self.values.setdefault(site, tensor.clone())
            if origin.rounding:
                self.roundings.setdefault(site, origin.rounding)
        if self.wanted and all(site in self.values for site in self.wanted):
            raise _Seen
        return super().answer(op)


class _Seen(BaseException):
    """Ends a pass early, past any `except Exception` of the module's."""


def rounded_positions(borrowed: Borrowed, convention: Convention, short: Angles, longest: int) -> Iterator[Finding]:
    """Measure, on a long input, what a `short` pass saw rounded."""
    if not (sites := _first_of_each_line(short.roundings)):
        return
    case = convention.case(0, Sizes(1, longest, longest) if longest > convention.sizes.length else None)
    own, exact = Angles(borrowed.paths, sites), Angles(borrowed.paths, sites)
    for angles in own, exact:
        with contextlib.suppress(_Seen):
            run_as_it_came(borrowed, convention, case, borrowed.dtype, angles, widen=angles is exact)
    for site in sites:
        if site in own.values and site in exact.values and (gap := _gap(own.values[site], exact.values[site])):
            rounding = short.roundings[site]
            cause = ROTARY_PRECISION if rounding in short.turning else POSITIONS
            evidence = f"Observed at length {case.sizes.length}: {gap} from the same code in float64."
            yield cause.seen(dtype_name(rounding.dtype), evidence, [rounding.place])


def _first_of_each_line(roundings: Mapping[Site, Rounding]) -> list[Site]:
    """Later layers only repeat the first one's lines, so the long pass need not reach them."""
    firsts: dict[object, Site] = {}
    for (place, op), rounding in roundings.items():
        firsts.setdefault((place.file, place.line, op, rounding.place.line), (place, op))
    return list(firsts.values())


def _positional(op: str, operands: list[Tensor]) -> list[Tensor]:
    if op in GATHERS:
        indices = operands[:1] if op == "embedding" else operands[1:]
        return [each for each in indices if each.dtype in (torch.int32, torch.int64)]
    if op == "exp":
        return [each.imag for each in operands[:1] if each.is_complex()]
    return [operands[ANGLE_AT[op]]] if op in ANGLE_AT else []


def _gap(own: Tensor, exact: Tensor) -> str:
    """In words; empty if it is harmless."""
    if own.shape != exact.shape or not own.numel():
        return ""
    if not own.is_floating_point():
        wrong = int((own != exact).sum())
        return f"{wrong} of {own.numel()} indices differ" if wrong else ""
    turn = (own.double() - exact.double() + math.pi).remainder(math.tau) - math.pi
    worst = float(turn.abs().nan_to_num(math.pi).max())
    return f"angles differ by up to {worst:.2f} radians" if worst > TOLERANCE else ""

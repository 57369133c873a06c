"""Name a function of one number. It is sampled far beyond the usual range, where clamps show."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.causes import Cause, design
from ....core.compare import COARSE
from ....core.formula import unchanged
from ..fit import confirmed, roundest
from ..part import Deviation, Found

Function = Callable[[Tensor], Tensor]
NAMED: dict[str, Function] = {
    "ReLU": F.relu,
    "GELU": F.gelu,
    "tanh GELU": partial(F.gelu, approximate="tanh"),
    "sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "squared ReLU": lambda x: F.relu(x).square(),
    "ELU": F.elu,
    "SELU": F.selu,
    "Mish": F.mish,
    "Hardswish": F.hardswish,
    "Softplus": F.softplus,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
_MAGNITUDES = torch.logspace(-1.5, 4, 23, dtype=torch.float64, device="cpu")
SAMPLES = torch.cat([-_MAGNITUDES.flip(0), _MAGNITUDES])

CLAMPED = design("feedforward.clamped", "The feed-forward's hidden units are clamped{, far from zero}.", at=("clamp",))
WRONG_SIDE = Cause(
    "feedforward.clamp-wrong-side",
    "The feed-forward's hidden units are clamped to {one side of zero}, so ordinary ones all come out alike.",
    "A clamp should only cut off values far from zero.",
    "Pass the limit by name, as `max=`.",
    at=("clamp",),
    local=True,
)
NO_ACTIVATION = Cause(
    "feedforward.no-activation",
    "Nothing stands between the feed-forward's two projections, so together they are one linear map.",
    "It should be W2 activation(W1 x + b1) + b2.",
    "Apply ReLU or GELU to the hidden units, and keep the result.",
    local=True,
)
REPEATED = Cause(
    "feedforward.activation-repeated",
    "The feed-forward applies {its activation} twice.",
    "It should be W2 activation(W1 x + b1) + b2.",
    "Apply the activation once.",
    at=("gelu", "silu", "tanh", "sigmoid", "last"),
    local=True,
)
RESCALED = Cause(
    "feedforward.rescaled",
    "In eval mode the feed-forward's hidden units are multiplied by {a constant}.",
    "They should pass unscaled; dropout rescales in training only.",
    "Remove the factor.",
    at=("mul", "div", "last"),
    local=True,
)
SILU_DIVIDES = Cause(
    "feedforward.silu-divides",
    "The feed-forward's activation is x / sigmoid(x), which grows without bound below zero.",
    "SiLU is x * sigmoid(x), or x / (1 + exp(-x)).",
    "Multiply by the sigmoid, or call `F.silu`.",
    at=("div",),
    local=True,
)


@dataclass(frozen=True)
class Leaky:
    slope: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.leaky_relu(x, self.slope)


@dataclass(frozen=True)
class Swish:
    slope: float

    def __call__(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.slope * x)


@dataclass(frozen=True)
class XIELU:
    above: float
    below: float
    slope: float

    def __call__(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, self.above * x * x, self.below * (x.clamp(max=0).expm1() - x)) + self.slope * x


@dataclass(frozen=True)
class Clamped:
    function: Function
    low: float
    high: float
    first: bool  # whether the clamp falls on the function's input, or on its result

    def __call__(self, x: Tensor) -> Tensor:
        if self.first:
            return self.function(x.clamp(self.low, self.high))
        return self.function(x).clamp(self.low, self.high)


def name_of(function: Function) -> str:
    if isinstance(function, Clamped):
        return (
            f"{name_of(function.function)} clamped at {function.high if function.high < torch.inf else function.low:g}"
        )
    if isinstance(function, XIELU):
        return "xIELU"
    if isinstance(function, Swish):
        return f"Swish with slope {function.slope:g}"
    named = (name for name, known in NAMED.items() if known is function)
    return next(named, "leaky ReLU" if isinstance(function, Leaky) else "no activation")


def error_of(function: Function, values: Tensor) -> float:
    """At each sample by its own size, or the far ones would drown the near ones."""
    expected = function(SAMPLES)
    errors = (expected - values).abs() / (1 + values.abs())
    errors[expected == values] = 0  # where both overflow alike, their difference is NaN
    return float(errors.nan_to_num(torch.inf).max())


def explain_activation(values: Tensor, bounds: list[float]) -> tuple[Function, Found] | None:
    """The function that gives `values` at SAMPLES, without its faults. `bounds` are where a clamp may lie."""
    for intended, actual, cause, detail in _candidates(values, bounds):
        if (error := error_of(actual, values)) <= COARSE / 10:
            deviations = [Deviation(cause, detail, {"activation": actual}, (), confirmed(error))] if cause else []
            return intended, Found(deviations, error=max(error, 1e-7 * isinstance(actual, XIELU)))  # it clamps near 0
    return None


class Candidate(NamedTuple):
    intended: Function
    actual: Function
    cause: Cause | None = None
    detail: str = ""


def _candidates(values: Tensor, bounds: list[float]) -> Iterator[Candidate]:
    at = int((SAMPLES - 1).abs().argmin())
    leaky = Leaky(roundest(float(values[0] / SAMPLES[0])))
    swish = Swish(roundest(float(torch.logit(values[at] / SAMPLES[at]) / SAMPLES[at]), 1e-9))
    yield from (Candidate(each, each) for each in NAMED.values())
    yield Candidate(F.relu, unchanged, NO_ACTIVATION)
    yield Candidate(F.silu, _over_sigmoid, SILU_DIVIDES)
    yield from (Candidate(each, each) for each in (leaky, swish, _xielu(values, at)))
    lows, highs = [-torch.inf, *bounds], [torch.inf, *bounds, float(values[-1])]
    functions: list[Function] = [*NAMED.values(), swish]
    for function in functions:
        for low, high, first in ((a, b, c) for a in lows for b in highs for c in (True, False) if a < b):
            clamped = Clamped(function, low, high, first)
            if low > 0 or high < 0:
                yield Candidate(function, clamped, WRONG_SIDE, f"at least {low:g}" if low > 0 else f"at most {high:g}")
            yield Candidate(clamped, clamped, CLAMPED, f": {name_of(clamped)}")
    for name, function in NAMED.items():
        yield Candidate(function, partial(_twice, function), REPEATED, name)
        factor = float(values[-1] / function(SAMPLES)[-1])
        yield Candidate(function, partial(_times, function, factor), RESCALED, f"{factor:.4g}")


def _xielu(values: Tensor, at: int) -> XIELU:
    near, far = (values[each] / SAMPLES[each] for each in (at, at + 4))
    above = float((far - near) / (SAMPLES[at + 4] - SAMPLES[at]))
    slope = float(near - above * SAMPLES[at])
    return XIELU(above, float((values[0] - slope * SAMPLES[0]) / (SAMPLES[0].expm1() - SAMPLES[0])), slope)


def _over_sigmoid(x: Tensor) -> Tensor:
    return x / torch.sigmoid(x)


def _twice(function: Function, x: Tensor) -> Tensor:
    return function(function(x))


def _times(function: Function, factor: float, x: Tensor) -> Tensor:
    return function(x) * factor

"""Search for the formula that reproduces a norm or a table: fewest deviations first, constants solved for."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from ...core.causes import Cause
from ...core.compare import COARSE, EXACT
from ...core.formula import Norm, Sinusoid
from .part import Deviation

Formula = TypeVar("Formula", Norm, Sinusoid)


@dataclass(frozen=True)
class Fit(Generic[Formula]):
    base: Formula  # with the options that torch.nn has too
    deviations: tuple[Deviation, ...] = ()
    error: float = math.inf

    @property
    def form(self) -> Formula:
        """What the module computes."""
        return changed(self.base, self.deviations)

    @property
    def intended(self) -> Formula:
        """What it would compute without its faults."""
        return changed(self.base, [each for each in self.deviations if each.cause.severity != "fault"])

    @property
    def holds(self) -> bool:
        return self.error <= COARSE


def changed(form: Formula, deviations: Iterable[Deviation]) -> Formula:
    return replace(form, **{name: value for each in deviations for name, value in (each.change or {}).items()})


def ways(*causes: Cause) -> list[Deviation]:
    return [
        Deviation(cause, detail, change)
        for cause in causes
        for detail, changes in cause.ways.items()
        for change in changes
    ]


def together(deviations: Sequence[Deviation], count: int) -> Iterator[tuple[Deviation, ...]]:
    """Every choice of `count` deviations that change different steps."""
    for chosen in itertools.combinations(deviations, count):
        steps = [step for each in chosen for step in each.change or ()]
        if len(steps) == len(set(steps)) and len({each.cause for each in chosen}) == count:
            yield chosen


def best(fits: Iterable[Fit[Formula]], enough: float = EXACT) -> Fit[Formula] | None:
    """The first fit that is close `enough`, or else the closest that holds."""
    closest = None
    for fit in fits:
        if fit.error <= enough:
            return fit
        if fit.holds and (closest is None or fit.error < closest.error):
            closest = fit
    return closest


def solve(error: Callable[[float], float], grid: Sequence[float], promising: float = 0.25) -> tuple[float, float]:
    """The constant with the least error, and that error: the best point of a grid, refined between its neighbours.

    The answer is the roundest number that fits as well.
    """
    errors = [error(value) for value in grid]
    at = errors.index(min(errors))
    if not EXACT < errors[at] < promising:
        return grid[at], errors[at]
    low, high = grid[max(at - 1, 0)], grid[min(at + 1, len(grid) - 1)]
    step = (3 - 5**0.5) / 2
    found, least = grid[at], errors[at]
    for attempt in range(70):  # golden section
        trial = found + step * (high - found) if high - found > found - low else found - step * (found - low)
        if (result := error(trial)) < least:
            low, high = (found, high) if trial > found else (low, found)
            found, least = trial, result
        else:
            low, high = (low, trial) if trial > found else (trial, high)
        if attempt == 15 and least > 0.01:
            return found, least
    for digits in range(1, 7):
        rounded = float(f"{found:.{digits}g}")
        if (result := error(rounded)) <= max(3 * least, EXACT / 100):
            return rounded, result
    return found, least


def roundest(number: float, tolerance: float = 1e-11) -> float:
    """A measured constant with as few digits as its tolerance allows."""
    candidates = (float(f"{number:.{digits}g}") for digits in range(1, 8))
    return next((each for each in candidates if math.isclose(each, number, rel_tol=tolerance)), number)


def confirmed(error: float, what: str = "this step") -> str:
    return f"Confirmed: with that change the formula reproduces {what} to {max(error, 1e-16):.0e}."

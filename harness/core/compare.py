"""How two results are compared: the largest difference, relative to the largest expected entry."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

EXACT = 1e-10  # float64 noise stays below 1e-13
COARSE = 1e-5  # a float32 step inside a float64 run leaves up to 1e-6

Result = Tensor | Mapping[str, Tensor]


def tolerance_for(error: float) -> float:
    """For a whole formula whose steps are off by up to `error`."""
    return COARSE if error > EXACT / 100 else EXACT


def difference(actual: Tensor, expected: Tensor, scale: float | None = None) -> float:
    """Infinite when the shapes differ or anything is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    if expected.numel() == 0:
        return 0.0
    actual, expected = actual.detach().double(), expected.detach().double()
    gap = float((actual - expected).abs().max())
    if not math.isfinite(gap):
        return math.inf
    return gap / ((float(expected.abs().max()) if scale is None else scale) or 1.0)


def worst(actual: Result, expected: Result) -> tuple[str, float]:
    """The entry that differs most. Entries share one scale, because some gradients are zero but for noise."""
    if isinstance(actual, Tensor) or isinstance(expected, Tensor):
        assert isinstance(actual, Tensor) and isinstance(expected, Tensor)
        return "the output", difference(actual, expected)
    scale = max(float(tensor.detach().abs().max()) for tensor in expected.values())
    errors = {name: difference(actual[name], tensor, scale) for name, tensor in expected.items()}
    return max(errors.items(), key=lambda item: item[1])


def assert_same(actual: Result, expected: Result, tolerance: float = EXACT) -> None:
    name, error = worst(actual, expected)
    if error <= tolerance:
        return
    got, wanted = (result if isinstance(result, Tensor) else result[name] for result in (actual, expected))
    if got.shape != wanted.shape:
        raise AssertionError(f"{name} has shape {list(got.shape)}, expected {list(wanted.shape)}")
    if not bool(torch.isfinite(got).all() and torch.isfinite(wanted).all()):
        raise AssertionError(f"{name} is not finite")
    raise AssertionError(f"{name} differs by {error:.2g} of its largest entry; {tolerance:.0e} is allowed")


def assert_same_distribution(actual: Tensor, expected: Tensor) -> None:
    """Rows are independent draws. Each entry's mean and spread, and the pooled spread, agree to six standard errors."""

    def statistics(draws: Tensor) -> Tensor:
        draws = draws.flatten(1)
        squares = (draws - draws.mean(0)).square()
        return torch.cat([draws, squares, squares.mean(1, keepdim=True)], 1)

    ours, theirs = statistics(actual), statistics(expected)
    z = float(((ours.mean(0) - theirs.mean(0)).abs() / ((ours.var(0) + theirs.var(0)) / len(ours)).sqrt()).max())
    assert z < 6, f"the distributions differ by {z:.1f} standard errors"

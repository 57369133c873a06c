"""One call for a model of images or vectors that takes further inputs: timesteps, labels, conditions or a text."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, invoke_users_code
from .hints import likely_lengths, likely_widths
from .search import Progress, distinct_sizes, signature_of
from .shapes import likely_shapes

ROWS = 2
MAP = 4, 5  # the sides of a backbone's result
FIRSTS = 2  # of the first inputs, those that get furthest are tried with all others
RUNS = 10**9  # how far a call gets that runs


def guessed_example(
    borrowed: Borrowed, function: Callable[..., Any]
) -> tuple[tuple[Tensor, ...], dict[str, Any]] | None:
    """Each further input in turn takes the value with which the call gets furthest."""
    required = [each for each in signature_of(function).values() if each.default is each.empty]
    further, widths = max(len(required) - 1, 0), likely_widths(borrowed.module)[:4]
    length = distinct_sizes(widths[0]).length
    shapes = [*likely_shapes(borrowed.module), *((length, width) for width in widths if further)]
    shapes += [(widths[0], *MAP)] if further else []
    options = _further_inputs(borrowed, widths)

    def progress(args: list[Tensor]) -> int:
        borrowed.reset()
        made = Progress()
        try:
            with torch.no_grad(), made:
                invoke_users_code(function, *(each.clone() for each in args))
        except REFUSALS:
            return made.calls
        return RUNS

    calls = [[_noise(*shape), *options[:1] * further] for shape in shapes if further < 5]
    reached = [(progress(args), args) for args in calls]
    for furthest, args in sorted(reached, key=lambda each: -each[0])[:FIRSTS]:
        for place in [*range(1, further + 1)] * (further + 1):  # an input may count only once another is right
            for trial in (
                [*args[:place], each, *args[place + 1 :]] for each in [*options, *_beside(args[0])] if furthest < RUNS
            ):
                if (got := progress(trial)) > furthest:
                    furthest, args = got, trial
        if furthest == RUNS:
            return tuple(each.clone() for each in args), {}
    return None


def _further_inputs(borrowed: Borrowed, widths: list[int]) -> list[Tensor]:
    lengths = likely_lengths(borrowed.module, widths[0])
    words = [1 + torch.arange(ROWS * length).view(ROWS, length) % 3 for length in lengths]
    return [torch.arange(ROWS), *(_noise(width) for width in widths), *(_noise(13, width) for width in widths), *words]


def _beside(x: Tensor) -> list[Tensor]:
    """For a map of features: its positions, its padding, and a table of queries that has no rows."""
    if x.shape[2:] != MAP:
        return []
    return [x.flip(-1), torch.zeros(ROWS, *MAP, dtype=torch.bool), _noise(7, x.size(1))[0]]


def _noise(*shape: int) -> Tensor:
    return torch.randn(ROWS, *shape, generator=torch.Generator().manual_seed(len(shape)))

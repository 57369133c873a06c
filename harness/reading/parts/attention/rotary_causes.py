"""The ways in which rotary positions go wrong, and the words for sound ones."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ....core.causes import Cause
from ....laws.angles import ROTARY_PRECISION
from ....tracing.graph import Node
from ..fit import roundest
from ..part import Deviation

SHOULD = "Each pair of features should be turned by its position times its frequency, in queries and keys alike."
POSITIONS = "Take the angles from `torch.arange(length)`, along the axis of the positions."


def _cause(id: str, does: str, fix: str, local: bool = True) -> Cause:
    return Cause(f"rotary.{id}", does, SHOULD, fix, at=("mul",), explains=("positions.missing",), local=local)


AXIS = _cause("axis", "The rotation's angle grows along {another axis}, not along the sentence.", POSITIONS, False)
CONSTANT = _cause("constant", "The rotation is the same at every position, so it cancels in the scores.", POSITIONS)
UNEVEN = _cause("positions", "The rotary positions do not count up evenly {along the sentence}.", POSITIONS)
UNLIKE = _cause(
    "queries-and-keys-differ",
    "{Queries and keys are not turned alike}, so with this rotation scores do not depend on the distance alone.",
    "Apply the same rotation, with the same positions, to both.",
)
TABLE_LAYOUT = _cause(
    "table-layout",
    "The rotary table's layout disagrees with the pairing, so the two features of a pair turn by different angles.",
    "For pairs in halves repeat the angles with `cat`; for neighbouring pairs use `repeat_interleave`.",
)
NO_ROTATION = _cause(
    "not-a-rotation",
    "The rotary step is no rotation: it {changes the lengths of the vectors}.",
    "Compute (a cos - b sin, a sin + b cos) for each pair (a, b), from the values before the step.",
)
ACROSS_HEADS = _cause(
    "across-heads",
    "The rotary step pairs features of different heads, so scores do not depend on the distance alone.",
    "Split the heads first, then rotate each.",
)
ON_VALUES = _cause(
    "on-values",
    "The rotary step turns the values too, so a result depends on where in the sentence it stands.",
    "Rotate queries and keys only.",
)


def rounded_frequencies(frequencies: Tensor, nodes: Sequence[Node]) -> Iterator[Deviation]:
    """A table of frequencies that was cast with the model holds nothing but numbers of 16 bits."""
    plain = frequencies.log2()
    for dtype in (torch.bfloat16, torch.float16) if not torch.allclose(plain, plain.round()) else ():
        if torch.allclose(frequencies.to(dtype).double(), frequencies, rtol=1e-9, atol=1e-14):
            detail = f"{str(dtype).removeprefix('torch.')}: the table of frequencies is rounded to it"
            yield Deviation(ROTARY_PRECISION, detail, {}, nodes, "Observed: that type holds each of them exactly.")
            return


def describe(columns: Tensor, speeds: Tensor, head_width: int) -> tuple[str, dict[str, str]]:
    """The phrase for a sound rotation, and its conventions. `columns` [pair, 2] are one head's, `speeds` all heads'."""
    pairs, gaps = len(columns), (columns[:, 1] - columns[:, 0]).unique().tolist()
    pairing = "in halves" if gaps == [pairs] else "interleaved" if gaps == [1] else "in pairs of its own"
    backwards = bool((speeds < 0).all())
    words = [f"rotary {pairing}", *["backwards"] * backwards, _frequencies(speeds.abs())]
    words += [f"on {2 * pairs} of {head_width} features"] * (2 * pairs < head_width)
    return ", ".join(words), {"rotary pairing": pairing + ", backwards" * backwards}


def _frequencies(speeds: Tensor) -> str:
    own, pairs = speeds[0], speeds.shape[1]
    if pairs == 1:
        return f"frequency {own[0]:.4g}"
    if not torch.allclose(speeds, own, rtol=1e-6):
        return "other frequencies in each head"
    ratios = own[:-1] / own[1:]
    if not torch.allclose(ratios, ratios[0], rtol=2e-2):
        return f"rescaled frequencies from {own[0]:.4g} to {own[-1]:.4g}"
    base = roundest(float(own[0] / own[-1]) ** (pairs / (pairs - 1)), 1e-3)
    return f"base {base:,.10g}" + f", positions divided by {1 / own[0]:.4g}" * (abs(float(own[0]) - 1) > 1e-2)

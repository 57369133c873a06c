"""Windows on a plane, shifted or not: each position attends within a rectangle of its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.causes import Cause, design
from ....core.formula import Reach
from ....tracing.graph import Node
from ..part import Deviation, Found, fault
from .planes import Plane, planes

WINDOWS = design("mask.windows", "Each position attends within {its window on a plane}.")
WRAPS = Cause(
    "mask.window-joins-edges",
    "A shifted window wraps round the plane unmasked, so patches of opposite edges attend to each other.",
    "A window should hold neighbours only.",
    "Number the regions of the rolled map along both of its spatial axes, and mask each pair whose numbers differ.",
    at=("masked_fill", "where", "add"),
    local=True,
)
TOGETHER, STRIDED, WRAPPED, SCATTERED = range(4)  # how a window lies along one axis, from best to worst


def read_windows(hidden: Tensor, nodes: Sequence[Node]) -> Found | None:
    """`hidden` is [query, key]."""
    first = (~hidden).int().argmax(1)  # it names each position's window
    if hidden.shape[0] != hidden.shape[1] or not torch.equal(hidden, first[:, None] != first):
        return None
    members = [(first == window).nonzero()[:, 0] for window in first.unique()]
    lies = {plane: max(_lie(plane, each) for each in members) for plane in planes(len(first), 3) if not plane.prefix}
    plane = min(lies, key=lambda each: (lies[each] == SCATTERED, len(each.sides), lies[each]), default=None)
    if plane is None or lies[plane] == SCATTERED or max(map(len, members)) == 1:
        return None
    words = f"{'strided ' * (lies[plane] == STRIDED)}windows of up to {max(map(len, members))} on a plane of {plane}"
    reach = Reach(causal=False, windows=tuple(first.tolist()), plane=plane.sides)
    found = Found([Deviation(WINDOWS, words, None, nodes)], {"built_in": reach}, facts={"windows": words})
    observed = f"Observed on the scores, for a plane of {plane}."
    return found + fault(WRAPS, "", nodes, observed) if lies[plane] == WRAPPED else found


def _lie(plane: Plane, members: Tensor) -> int:
    along = [each.unique() for each in plane.coordinates[members].T]
    if len(torch.cartesian_prod(*along)) != len(members):
        return SCATTERED
    return max(
        _along(each.diff().tolist(), int(each[-1] - each[0]) == side - 1)
        for each, side in zip(along, plane.sides, strict=True)
    )


def _along(steps: list[int], spans_the_side: bool) -> int:
    gaps = [step for step in steps if step > 1]
    if not gaps:
        return TOGETHER
    if spans_the_side and len(gaps) == 1:
        return WRAPPED
    return STRIDED if len({*steps}) == 1 else SCATTERED

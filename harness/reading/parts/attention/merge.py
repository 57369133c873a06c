"""From the weights to the output projection: each query's weighted values, side by side, and perhaps gated."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.causes import Cause, design
from ....core.compare import difference
from ....core.formula import Norm, Step, Weights, project, within
from ....tracing.graph import Node, between, piece
from ....tracing.origins import Origins, origins_of
from ..feedforward.read import inner_norm
from ..flow import Flow
from ..norm.cut import find_norms
from ..part import Deviation, Found, Unknown, fault
from .cut import AttentionCut
from .heads import OBSERVED
from .operands import coordinates
from .softmax import FORMULA

GATES: dict[str, Callable[[Tensor], Tensor]] = {"sigmoid": torch.sigmoid, "silu": F.silu, "softplus": F.softplus}

GATE = design("attention.gated", "The heads' results are scaled by {a gate} before the output projection.", at=("mul",))
MERGE = Cause(
    "attention.head-merge",
    "Heads are merged {in a way that does not undo their split}.",
    "Each position should get its own heads' results side by side.",
    "Transpose back to [batch, length, heads, head width] before the reshape.",
    at=("view", "reshape", "flatten", "cat", "last"),
)
GAIN = Cause(
    "attention.gain",
    "The weighted values are multiplied by {a constant}, so the weights do not sum to 1.",
    FORMULA,
    "Remove the factor.",
    at=("div", "mul", "last"),
    local=True,
)
VALUES_SCALED = design("attention.values-scaled", "The values are multiplied by {a constant}.", at=("mul", "div"))
SCALE_LATE = Cause(
    "attention.scale-after-softmax",
    "The scale 1 / sqrt(head width) falls after the softmax, so the scores are unscaled and the weights too small.",
    FORMULA,
    "Divide the scores before the softmax.",
    at=("div", "mul"),
    local=True,
)
SOFTMAX_LATE = Cause(
    "softmax.after-values",
    "The softmax falls on the weighted values instead of the scores.",
    FORMULA,
    "Take the softmax of the scores, then multiply by V.",
    at=("softmax",),
    explains=("softmax.missing",),
)


@dataclass(frozen=True)
class Gate(Step):
    activation: str

    def on_merged(self, weights: Weights, merged: Tensor, query_input: Tensor) -> Tensor:
        return merged * GATES[self.activation](project(query_input, weights, "gate"))


@dataclass(frozen=True)
class MergedNorm(Step):
    norm: Norm

    def on_merged(self, weights: Weights, merged: Tensor, query_input: Tensor) -> Tensor:
        return self.norm(within(weights, "norm"), merged)


@dataclass(frozen=True)
class Merging:
    """[batch, position, feature] of the output projection's input."""

    origins: Origins  # among the flattened results of the weighted sums
    gates: Tensor | None  # [feature]: the projected feature that gates it
    found: Found
    nodes: list[Node]


def measure_merge(flow: Flow, cut: AttentionCut) -> Merging | Found:
    """Or only a fault, where the entries cannot be followed."""
    gathers, end = [site.gather for site in cut.sites], cut.last.source
    nodes = [node for node in between(gathers, [end]) if node in flow.live]
    skipped, found, gates = {}, Found(), None
    for node in nodes:
        outside = [each for each in flow.inputs(node) if each not in nodes and each not in gathers]
        if node.op == "softmax":
            skipped[node], found = node.parents[0], found + fault(SOFTMAX_LATE, "", [node], "Observed in the trace.")
        elif node.op == "mul" and outside:
            skipped[node] = next(each for each in flow.inputs(node) if each not in outside)
            gates, more = _read_gate(flow, cut, node, skipped[node], outside[0], skipped)
            found += more
    for norm in find_norms(flow, nodes):
        if norm.source.value.shape[-1] == cut.last.rows.shape[-1]:
            form, more = inner_norm(norm, "the attention")
            skipped[norm.end], found = norm.source, found + more + Found(steps=(MergedNorm(form or Norm()),))
    origins = origins_of(piece(gathers, [end], skipped).flat, sum(each.size for each in gathers))
    if (
        origins
        and not origins.mixes
        and difference(origins.factor[:, 0], origins.factor[:1, 0].expand(end.size)) < 1e-9
    ):
        return Merging(origins[cut.last.rows], gates, found, nodes)
    if sum(each.size for each in gathers) == end.size and any(node.op == "mean" for node in nodes[:2]):
        return fault(MERGE, "by averaging them", nodes, OBSERVED)
    raise Unknown("further steps between its heads and its output projection")


def merged_features(merging: Merging, places: Tensor, heads: int, by_row: bool) -> Tensor | str:
    """[head, feature]: where each stands in the output projection's input. Otherwise, how the merge goes wrong.

    `places` [4, entry] holds the row, head, position and feature of each entry of the weighted sums.
    """
    batch, head, position, feature = places[:, merging.origins.index[..., 0]]
    rows, positions, columns = torch.meshgrid(*map(torch.arange, batch.shape), indexing="ij")
    if bool((position != positions).any()):
        return "by a reshape with no transpose, which mixes positions with heads"
    if by_row and bool(((batch != rows) | (head != head[0, 0])).any()):
        return "in another order of batch and heads than they were stacked in, which mixes rows of the batch"
    merged = torch.full((heads, int(places[3].max()) + 1), -1).index_put_((head[0, 0], feature[0, 0]), columns[0, 0])
    if merged.numel() != columns.shape[-1]:
        raise Unknown("heads that are not simply put side by side")
    return "by copying one head to others" if bool((merged < 0).any()) else merged


def _read_gate(
    flow: Flow, cut: AttentionCut, product: Node, attended: Node, gate: Node, skipped: dict[Node, Node]
) -> tuple[Tensor, Found]:
    activations = [node for node in flow.before([gate])[0] if node.op in GATES]
    if len(activations) != 1:
        raise Unknown("a gate of its own on the heads' results")
    starts, others = (
        [first.node for first in cut.firsts],
        {node: to for node, to in skipped.items() if node is not product},
    )
    way = piece(
        [*starts, attended], [cut.last.source], cut.unbiased | others | {activations[0]: activations[0].parents[0]}
    )
    origins = origins_of(
        lambda x: way.flat(torch.cat([x, torch.ones(attended.size)])), sum(each.size for each in starts)
    )
    if origins is None or origins.mixes:
        raise Unknown("a gate of its own on the heads' results")
    words = f"a {activations[0].op} gate"
    found = Found([Deviation(GATE, words, None, [product])], steps=(Gate(activations[0].op),), facts={"gate": words})
    return coordinates(cut)[2][origins.index[cut.last.rows[0, 0], 0]], found

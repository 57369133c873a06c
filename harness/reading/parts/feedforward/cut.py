"""Pair projections into feed-forwards. One that pairs with none is a stage of its own."""

from collections.abc import Mapping
from dataclasses import dataclass

from ....tracing.graph import Node
from ..flow import Cut, Flow
from ..projection import Projection, is_weighted


@dataclass(frozen=True, eq=False)
class FeedForwardCut(Cut):
    firsts: list[Projection]
    core: list[Node]  # between the first projections and the last
    last: Projection | None


def is_depthwise(node: Node) -> bool:
    """Whether it convolves each feature alone, along one axis."""
    return node.op == "conv1d" and node.argument(1, "weight").value.size(1) == 1 < node.value.size(1)


def _projects(node: Node) -> bool:
    return is_weighted(node) and not is_depthwise(node)


def find_feed_forwards(flow: Flow, free: Mapping[Node, None]) -> list[FeedForwardCut]:
    unpaired: dict[Node, Projection] = {}
    cuts = []
    for projection in (each for node, each in flow.projections.items() if node in free):
        core, ends = flow.before([projection.source], lambda node: _projects(node) or node not in free)
        if all(end in unpaired for end in ends):
            firsts = [unpaired.pop(end) for end in ends]
            cuts.append(FeedForwardCut([*ends, *core, *projection.nodes], projection.output, firsts, core, projection))
        else:
            unpaired[projection.node] = projection
    return cuts + [FeedForwardCut(each.nodes, each.output, [each], [], None) for each in unpaired.values()]

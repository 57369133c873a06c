"""Find blocks of routed experts. Each runs from the router's input to the sum that joins the main path."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ....tracing.graph import Node, ancestors, between, descendants, unmoved
from ..axes import canonical
from ..flow import Cut, Flow
from ..norm.cut import WHOLE_NORMS
from ..projection import WEIGHTED, Projection, is_weighted

CHOICES = {"topk", "max", "argmax", "sort", "argsort"}


@dataclass(frozen=True, eq=False)
class ExpertsCut(Cut):
    router: Projection
    choices: list[Node]  # the calls that pick from the router's scores
    end: Node


def find_experts(flow: Flow, free: Mapping[Node, None]) -> Iterator[ExpertsCut]:
    taken: set[Node] = set()
    for router in (each for node, each in flow.projections.items() if node in free):
        scores, _ = flow.after([router.node], lambda node: node.op in WEIGHTED or node.op in WHOLE_NORMS)
        choices = [child for node in scores for child in node.children if child.op in CHOICES and not child.is_real]
        small = all(each.parents[0].size <= router.node.size for each in choices)
        if router.node in taken or not (choices and small) or router.width == router.rows.shape[-1]:
            continue
        if end := _end(flow, router, free):
            nodes = [
                node
                for node in between([unmoved(router.source)], [end])
                if node in free and unmoved(node) is not unmoved(router.source)
            ]
            taken |= {*nodes}
            if sum(node.op in WEIGHTED for node in nodes) > 2:
                yield ExpertsCut(nodes, canonical(end, flow.sizes), router, choices, end)


def _end(flow: Flow, router: Projection, free: Mapping[Node, None]) -> Node | None:
    """The last tensor of the input's size that the router bears on, before the main path, a norm or a projection."""
    source, end = unmoved(router.source), None
    routed = set(descendants([router.node]))
    for node in (node for node in flow.live if node in routed and node is not router.node):
        inputs = flow.inputs(node)
        joins = node.op == "add" and any(_is_main(flow, each, source) for each in inputs if each not in routed)
        reads_end = end is not None and end.value.shape == source.value.shape and end in inputs
        normalises = node.op in WHOLE_NORMS | {"pow", "square", "mean", "var"} and reads_end
        if node not in free or joins or normalises:
            break
        if node.size == source.size and canonical(node, flow.sizes) is not None:
            end = node
    return end if end and any(map(_multiplies, ancestors([end], lambda node: node.index > source.index))) else None


def _is_main(flow: Flow, node: Node, source: Node) -> bool:
    """As opposed to an expert's result, which is reached from the source through projections only."""
    _, ends = flow.before([node], lambda each: is_weighted(each) or each.index <= source.index)
    return node.size == source.size and any(not is_weighted(end) or end.index < source.index for end in ends)


def _multiplies(node: Node) -> bool:
    return node.op in WEIGHTED

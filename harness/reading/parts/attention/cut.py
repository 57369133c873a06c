"""Find the attentions in a flow: two products in a row, with the projections before and after them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ....tracing.graph import Node, between, unmoved
from ....tracing.ops import KEEPS_VALUES, PICKS
from ..flow import Cut, Flow
from ..norm.cut import NormCut, find_norms
from ..projection import Projection, is_weighted, unprojected


@dataclass(frozen=True)
class Site:
    """An attention has one, or one for each head or block of queries that it takes in turn."""

    score: Node  # queries by keys
    gather: Node  # weights by values
    shares: Node  # the weights
    values: Node


@dataclass(frozen=True)
class Latent:
    """A narrow projection, perhaps normed, that a first projection reads instead of the input."""

    down: Projection
    norm: NormCut | None
    nodes: list[Node]


@dataclass(frozen=True, eq=False)
class AttentionCut(Cut):
    sites: list[Site]
    firsts: list[Projection]  # those that feed the products, and any that gates the result
    latents: dict[Projection, Latent]
    core: list[Node]  # between the first projections and the last
    last: Projection  # without a weight where there is no output projection

    @property
    def unbiased(self) -> dict[Node, Node]:
        """For a replay in which the first projections' results already hold their biases."""
        return {each.biased: each.biased.sources[0] for each in self.firsts if each.biased}


def find_attentions(flow: Flow, free: Mapping[Node, None]) -> Iterator[AttentionCut]:
    by_end: dict[Node, tuple[Projection, list[Site]]] = {}
    for site in _sites(flow):
        if last := _last(flow, site):
            by_end.setdefault(last.node, (last, []))[1].append(site)
    taken: set[Node] = set()
    for last, sites in by_end.values():
        if found := _cut(flow, sites, last, taken):
            taken |= {*found.nodes}
            yield found


def _sites(flow: Flow) -> Iterator[Site]:
    gathers: set[Node] = set()
    for score in filter(flow.is_product, flow.live):
        if score in gathers:
            continue
        weighed, ends = flow.after([score], lambda node: is_weighted(node) or flow.is_product(node))
        while twice := [end for end in ends if flow.is_product(end) and {*flow.inputs(end)} <= {*weighed}]:
            gathers |= {*twice}
            more, ends = flow.after(twice, lambda node: is_weighted(node) or flow.is_product(node))
            weighed += more
        if gather := next(filter(flow.is_product, ends), None):
            gathers.add(gather)
            values, shares = sorted(flow.inputs(gather), key=weighed.__contains__)
            yield Site(score, gather, shares, values)


def _last(flow: Flow, site: Site) -> Projection | None:
    """The output projection or, where there is none, the merged heads as they join the main path."""

    def joins_main_path(node: Node) -> bool:
        return node.op in ("add", "sub") and any(each.index < site.score.index for each in flow.inputs(node))

    way, ends = flow.after([site.gather], lambda node: is_weighted(node) or joins_main_path(node))
    if ends and ends[0] in flow.projections:
        return flow.projections[ends[0]]
    norms = find_norms(flow, way[1:])
    way = [node for node in way if not norms or node.index < norms[0].nodes[0].index]
    return next(filter(None, (unprojected(node, flow.sizes) for node in reversed(way))), None)


def _cut(flow: Flow, sites: list[Site], last: Projection, taken: set[Node]) -> AttentionCut | None:
    operands = [node for site in sites for node in (*flow.inputs(site.score), site.values)]
    main_path = {unmoved(each.source) for each in flow.projections.values() if each.node.index < last.node.index}
    main_path -= {node for node in main_path if node.index > sites[0].score.index}
    bare = {end for node in operands if (end := _plain_source(flow, node)) in main_path and not is_weighted(end)}
    _, ends = flow.before([last.source], lambda node: is_weighted(node) or node in bare or node in taken)
    firsts = [flow.projections.get(end) if end not in taken else None for end in ends]
    found = [first or unprojected(end, flow.sizes) for first, end in zip(firsts, ends, strict=True)]
    firsts_found = [each for each in found if each]
    if len(firsts_found) < len(found):
        return None
    core = between(ends, [last.source])
    latents = _latents(flow, firsts_found, last, taken)
    projected = [node for each in firsts_found for node in each.nodes]
    nodes = {*projected, *core, *last.nodes, *(node for each in latents.values() for node in each.nodes)}
    ordered = sorted(nodes, key=lambda node: node.index)
    return AttentionCut(ordered, last.output, sites, firsts_found, latents, core, last)


def _plain_source(flow: Flow, node: Node) -> Node:
    while node not in flow.roots and node.op in KEEPS_VALUES | PICKS:
        node = node.parents[0]
    return node


def _latents(flow: Flow, firsts: list[Projection], last: Projection, taken: set[Node]) -> dict[Projection, Latent]:
    found = {}
    for first in (each for each in firsts if each.weight):
        way, ends = flow.before([first.source], lambda node: is_weighted(node) or node in taken)
        down = flow.projections.get(ends[0]) if len(ends) == 1 and ends[0] not in taken else None
        if down and down.rows.shape[-1] == last.width:
            norms = find_norms(flow, way)
            found[first] = Latent(down, norms[0] if norms else None, [*down.nodes, *way])
    # One projection before all of them is no part of the attention.
    before_all = len(found) == len(firsts) and len({each.down for each in found.values()}) == 1
    return {} if before_all else found

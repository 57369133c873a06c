"""Find where a model's layers begin and end."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from ...core.case import Sizes
from ...tracing.graph import Node, ancestors, between, piece
from ...tracing.ops import KEEPS_VALUES, MOVES, PRODUCTS
from ...tracing.trace import Trace
from ..parts.attention.cut import AttentionCut
from ..parts.axes import canonical, layout_of
from ..parts.cuts import Cuts, cut
from ..parts.feedforward.cut import FeedForwardCut
from ..parts.feedforward.experts_cut import ExpertsCut
from ..parts.flow import Cut
from ..parts.norm.cut import STATISTICS, WHOLE_NORMS, NormCut
from ..parts.projection import is_weighted

ARITHMETIC = {"add", "sub", "mul", "div", "copy"}


@dataclass(frozen=True)
class Front:
    """What an input goes through before the first layer."""

    start: Node  # the input, or its embedding
    words: Node  # just before positions may be added
    placed: Node  # just after
    entry: Node  # what the layers get
    width: int


def is_product(node: Node) -> bool:
    """Of two computed tensors, as in attention."""
    return node.op in PRODUCTS and len(node.sources) > 1


def front_of(trace: Trace, start: Node, shaped: bool = False) -> Front | None:
    """The entry lies before the first norm, unless positions or a projection follow that norm on the way to the layers.

    An input that is `shaped`, like an image, may be normed on its way to becoming a sequence.
    """
    gates, norms = _gates(trace, start)
    if not (early := [node for node in gates if shaped or not norms or node.index < norms[0].index]):
        return None
    table = next(filter(_adds_table, reversed(gates)), None)
    until = next((norm.index for norm in norms if table and norm.index > table.index), math.inf)
    after = [node for node in gates if table and table.index <= node.index < until]
    placed = [*takewhile(lambda node: node.op in ARITHMETIC, after)][-1] if table else early[-1]
    words = [node for node in gates if node.op not in ARITHMETIC and node.index <= placed.index]
    entry = max(placed, *(after or early)[-1:], *filter(is_weighted, gates), key=lambda node: node.index)
    value = canonical(entry, trace.case.sizes)
    return Front(start, words[-1], placed, entry, value.shape[-1]) if words and value is not None else None


def _gates(trace: Trace, start: Node) -> tuple[list[Node], list[Node]]:
    """The tensors before the layers that everything later is computed from, and where norms begin among them."""
    sizes, flow = trace.case.sizes, {start: start.index}  # node: its last reader
    for node in ancestors([trace.output, *filter(is_product, trace.nodes)]):
        if node.is_real and (parents := [parent for parent in node.parents if parent in flow]):
            flow |= dict.fromkeys([*parents, node], node.index)
    attention = next(filter(is_product, flow), None)
    projections = [node for node in flow if attention and node.index < attention.index and is_weighted(node)]
    gates, norms, reach, branched = [], [], 0.0, False
    for node, read_until in flow.items():
        if node.within or (attention and all(node.index >= each.index for each in projections)):
            break
        if node.op in STATISTICS | WHOLE_NORMS or any(
            child.op in STATISTICS for child in node.children if node.op == "pow"
        ):
            norms.append(node)
        joins = node.op == "add" and sum(parent in flow for parent in node.parents) > 1
        branched |= node.op not in ARITHMETIC and reach > node.index and any(each.weighty for each in node.parents)
        if (joins and branched) or (norms and not attention):
            break  # a residual connection: the layers have begun
        if (
            reach <= node.index
            and (node.op not in KEEPS_VALUES or _puts_features_last(node))
            and canonical(node, sizes) is not None
        ):
            gates.append(node)
        reach = max(reach, read_until)
    return gates, norms


def _puts_features_last(node: Node) -> bool:
    """As after a convolution."""
    before = node.parents[0].value.shape if node.parents else ()
    return node.op in MOVES and len(before) == node.value.ndim == 3 and before[-1] != node.value.shape[-1]


def is_cut_into_patches(front: Front) -> bool:
    """With no positions added before they are a sequence, and no overlap that would tell of their places."""
    steps = ancestors([front.words], lambda node: bool(node.streams))
    return not any(overlaps(node) or _adds_table(node) for node in steps)


def overlaps(node: Node) -> bool:
    """Whether it is a convolution whose patches do."""
    if not node.op.startswith("conv"):
        return False
    kernel, stride = node.argument(1, "weight").value.shape[2:], node.argument(3, "stride", 1)
    return bool(kernel != (tuple(stride) if isinstance(stride, tuple | list) else (stride,) * len(kernel)))


def _adds_table(node: Node) -> bool:
    return node.op == "add" and any(not each.streams and each.value.squeeze().ndim > 1 for each in node.parents)


def first_mixing(trace: Trace, start: Node, end: Node) -> Node | None:
    """The step at which positions begin to affect one another, if `end` has a result for each of them."""
    sizes, way = trace.case.sizes, between([start], [end])
    sequences = [node for node in way if node.is_real and _positions(node, sizes) == _positions(start, sizes)]
    if end not in sequences or (order := layout_of(start, sizes)) is None:
        return None
    middle = order[:, order.shape[1] // 2].flatten()
    nudged = start.value.flatten().index_add(0, middle, middle.double().cos())
    values = dict(zip(sequences, piece([start], sequences)(nudged.view_as(start.value)), strict=True))

    def spreads(node: Node) -> bool:
        moved = canonical(node, sizes, value=(values[node] - node.value).abs() > 1e-9)
        return moved is not None and int(moved.any(2).any(0).sum()) > 1

    return next(filter(spreads, sequences)) if spreads(end) else None


def _positions(node: Node, sizes: Sizes) -> tuple[int, ...] | None:
    return None if (value := canonical(node, sizes)) is None else tuple(value.shape[:2])


def exit_of(trace: Trace, fronts: Mapping[str, Front]) -> Node | None:
    """The last sum or norm of the last layer. What follows is the head."""
    cuts = cut(trace, {front.entry: stream for stream, front in fronts.items()})
    if not cuts.attentions:
        return None
    body = _layers(cuts, fronts["x"].width)
    ends = {stage.end for stage in body if isinstance(stage, NormCut)}
    ends |= {stage.last.node for stage in body if isinstance(stage, AttentionCut | FeedForwardCut) and stage.last}
    candidates = []
    for node in reversed(ancestors([trace.output])):
        origins = cuts.origins.get(node)
        if origins and origins <= {*body, *fronts} and (node.op == "add" or node in ends):
            value = canonical(node, cuts.flow.sizes)
            candidates += [(node, value)] if value is not None and value.shape[-1] == fronts["x"].width else []
    after_all = (node for node, value in candidates if body[-1] in cuts.origins[node] and cuts.mix(node, value))
    exit = next(after_all, candidates[0][0] if candidates else None)
    if exit and not isinstance(body[-1], NormCut) and len(cuts.origins[exit]) == 1:  # a gain may precede its sum
        sums = [node for node, _ in candidates if node.index > exit.index and cuts.origins[node] > {body[-1]}]
        return [exit, *sums][-1]
    return exit


def _layers(cuts: Cuts, width: int) -> list[Cut]:
    """Up to the last attention, and its layer's feed-forward and norms."""
    body = cuts.stages[: cuts.stages.index(cuts.attentions[-1]) + 1]
    feed_forwards = 0
    for stage in cuts.stages[len(body) :]:
        if isinstance(stage, FeedForwardCut | ExpertsCut):
            joined = any(len(origins) > 1 and stage in origins for origins in cuts.origins.values())
            paired = isinstance(stage, ExpertsCut) or stage.last is not None
            feed_forwards += 1
            fits = stage.output is not None and stage.output.shape[-1] == width
            if not (joined or (paired and fits and feed_forwards == 1)):
                break
        body.append(stage)
    return body

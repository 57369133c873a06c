"""Fold low-rank adapters into the projections beside them, so that W x + s B A x reads as one weight."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from ...core.compare import EXACT, difference
from ...tracing.graph import Node, unmoved
from ...tracing.ops import KEEPS_VALUES
from ...tracing.trace import Trace
from .projection import Operands, become_linear, is_weighted, operands_of


def with_adapters_folded(trace: Trace) -> Trace:
    """The sums that join an adapter become projections. The given trace must not be used afterwards."""
    gone: set[Node] = set()
    for total in trace.nodes:
        if total.op == "add" and len(total.sources) == 2:
            gone |= _fold(total, *total.sources) or _fold(total, *total.sources[::-1])
    for node in trace.nodes if gone else ():
        node.children = [child for child in node.children if child not in gone]
    return replace(trace, nodes=[node for node in trace.nodes if node not in gone])


def _fold(total: Node, main: Node, side: Node) -> set[Node]:
    """The nodes that are no longer needed, if `side` is an adapter of `main`."""
    main_way, base = _back_to_projection(main)
    up_way, up = _back_to_projection(side)
    down_way, down = _back_to_projection(up.source) if up else ([], None)
    if not (base and up and down and unmoved(down.source) is unmoved(base.source)):
        return set()
    product = _matrix(up) @ _matrix(down)
    if product.shape != _matrix(base).shape or base.source.value.shape[:-1] != total.value.shape[:-1]:
        return set()
    added = F.linear(base.source.value, product)
    effective = _matrix(base) + product * (side.value.reshape(added.shape) * added).sum() / added.square().sum()
    bias = base.bias.value if base.bias else None
    if difference(F.linear(base.source.value, effective, bias), total.value) > EXACT:
        return set()
    weight = Node(effective, total.index - 0.5, "adapted", (base.weight, up.weight, down.weight), weighty=True)
    become_linear(total, base.source, weight, base.bias)
    return {*main_way, *up_way, *down_way}


def _back_to_projection(node: Node) -> tuple[list[Node], Operands | None]:
    way = [node]
    while way[-1].op in KEEPS_VALUES | {"mul", "div"} and len(way[-1].sources) == 1:
        way += way[-1].sources
    operands = operands_of(way[-1]) if is_weighted(way[-1]) else None
    return way, operands if operands and operands.weight.value.ndim == 2 else None


def _matrix(operands: Operands) -> Tensor:
    return operands.weight.value.movedim(operands.inward[0], -1)

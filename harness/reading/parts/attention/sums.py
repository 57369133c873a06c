"""Scores that are the sum of two products, as of a turned part and a plain one, read as one product."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....tracing.graph import Node
from ....tracing.ops import PRODUCTS
from ....tracing.trace import Trace
from ..products import product_of


def with_score_sums_folded(trace: Trace) -> Trace:
    """The given trace must not be used afterwards."""
    nodes = list(trace.nodes)
    for total in trace.nodes:
        halves = total.parents if total.op == "add" and len(total.parents) == 2 else ()
        if halves and all(_is_half(each, total) for each in halves) and (new := _joined(total, halves)):
            nodes = [node for node in nodes if node not in halves] + new
    return replace(trace, nodes=sorted(nodes, key=lambda node: node.index))


def _is_half(node: Node, total: Node) -> bool:
    return node.op in PRODUCTS and len(node.sources) == 2 and node.children == [total] and node.size == total.size


def _joined(total: Node, halves: tuple[Node, ...]) -> list[Node]:
    """Makes `total` a rearrangement of one product, and returns the nodes that this takes."""
    products = [each for each in map(product_of, halves) if each and not (each.summed_alone(0) or each.summed_alone(1))]
    if len(products) < 2:
        return []
    indices = [each.indices() for each in products]
    grid = max((result for _, _, result in indices), key=len)  # the one with an axis of heads
    rows = [_rows(grid, *own) for own in indices]
    place, streams = total.place, total.streams

    def node(op: str, function: partial[Tensor], parents: tuple[Node, ...], step: float) -> Node:
        value = function(*(each.value for each in parents))
        made = Node(value, total.index - step, op, parents, place, function, parents, streams=streams, tracked=True)
        for parent in parents:
            parent.children = [*(child for child in parent.children if child not in halves), made]
        return made

    left, right = (
        node(
            "cat",
            partial(_side_by_side, rows=[each[side] for each in rows], side=side),
            tuple(each.operands[side] for each in products),
            0.5,
        )
        for side in (0, 1)
    )
    product = node("matmul", partial(torch.matmul), (left, right), 0.25)
    order = grid.flatten().argsort().view(total.value.shape)
    total.op, total.function, total.args, total.kwargs = "index_select", torch.take, (product, order), {}
    total.parents, product.children = (product,), [total]
    return [left, right, product]


def _rows(grid: Tensor, left: Tensor, right: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    """One product's operands, in the blocks of another's result."""
    block, row, column = torch.unravel_index(result.flatten().argsort()[grid], result.shape)
    return left[block[..., 0], row[..., 0]], right[block[:, 0], column[:, 0]]


def _side_by_side(*operands: Tensor, rows: list[Tensor], side: int) -> Tensor:
    joined = torch.cat([operand.flatten()[own] for operand, own in zip(operands, rows, strict=True)], -1)
    return joined.mT if side else joined

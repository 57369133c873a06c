"""Take apart a projection that serves an attention and a feed-forward at once, as in PaLM and Flux."""

import operator
from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F

from ...tracing.graph import Node, ancestors, descendants, unmoved
from ...tracing.ops import ACTIVATIONS, PRODUCTS
from ...tracing.trace import Trace
from .projection import become_linear, is_weighted

SPLITS = "split", "chunk", "split_with_sizes", "tensor_split"


def with_projections_parted(trace: Trace) -> Trace:
    """In place. The last projections come first, since a first one is parted only where its pieces stay apart."""
    nodes = trace.nodes
    for part in _part_inputs, _part_results:
        for linear in [node for node in nodes if node.op == "linear" and node.sources]:
            if change := part(linear):
                gone, new = change
                gone.parents[0].children = [each for each in gone.parents[0].children if each is not gone]
                nodes = sorted([*(each for each in nodes if each is not gone), *new], key=lambda node: node.index)
    return replace(trace, nodes=nodes)


def _part_inputs(linear: Node) -> tuple[Node, list[Node]] | None:
    """W [a, b] is W1 a + W2 b."""
    joined = linear.sources[0]
    if joined.op != "cat" or len(joined.sources) != 2 or len(joined.children) != 1:
        return None
    pieces = joined.sources
    starts = [*accumulate((each.value.size(-1) for each in pieces), initial=0)]
    if starts[-1] != joined.value.size(-1) or sorted(map(_is_attended, pieces)) != [False, True]:
        return None
    if not any(map(_is_activated, pieces)):
        return None
    weight, bias, new = linear.argument(1, "weight"), linear.argument(2, "bias"), []
    for number, piece in enumerate(pieces):
        own = _sliced(weight, (slice(None), slice(*starts[number : number + 2])), linear)
        term = Node(linear.value, linear.index - (2 - number) / 8, place=linear.place, streams=piece.streams)
        piece.children = [each for each in piece.children if each is not joined]
        become_linear(term, piece, own, None if number else bias)
        term.value, term.children = F.linear(*(each.value for each in term.args)), [linear]
        new += [own, term]
    linear.op, linear.function, linear.kwargs = "add", torch.add, {}
    linear.args = linear.parents = tuple(new[1::2])
    return joined, new


def _part_results(linear: Node) -> tuple[Node, list[Node]] | None:
    """Each piece of W x is a projection of its own."""
    pieces = [each for each in linear.children if each.is_real]
    starts = [*accumulate((each.value.size(-1) for each in pieces), initial=0)]
    if not (pieces and all(each.op in SPLITS for each in pieces) and starts[-1] == linear.value.size(-1)):
        return None
    ways = [descendants([each], lambda node: not is_weighted(node)) for each in pieces]
    attending = {node for way in ways if any(each.op in PRODUCTS for each in way) for node in way}
    if not (attending and any(attending.isdisjoint(way) and ACTIVATIONS & {each.op for each in way} for way in ways)):
        return None
    new = []
    for number, piece in enumerate(pieces):
        own = [_sliced(each, slice(*starts[number : number + 2]), linear) for each in linear.parents[1:]]
        become_linear(piece, linear.sources[0], *own)
        new += own
    return linear, new


def _is_attended(node: Node) -> bool:
    return any(each.op in PRODUCTS for each in _since_a_projection(node))


def _is_activated(node: Node) -> bool:
    return not _is_attended(node) and any(each.op in ACTIVATIONS for each in _since_a_projection(node))


def _since_a_projection(node: Node) -> list[Node]:
    return ancestors([unmoved(node)], lambda each: bool(each.streams) and not is_weighted(each))


def _sliced(weight: Node, where: slice | tuple[slice, slice], linear: Node) -> Node:
    value, index = weight.value[where], linear.index - 3 / 8
    return Node(value, index, "getitem", (weight,), linear.place, operator.getitem, (weight, where), weighty=True)

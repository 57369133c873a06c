"""Fold a learnt gain for each feature into the projection before it, so that g * (W x + b) reads as one weight."""

import torch

from ...core.causes import Cause
from ...tracing.graph import Node, rerun
from ...tracing.ops import KEEPS_VALUES
from ...tracing.trace import Trace

FOLDED = "gained"  # the operation of such a weight
LAYER_SCALE = Cause(
    "wiring.layer-scale",
    "A learnt gain for each feature follows {a sublayer}.",
    "LayerScale is a design.",
    "Nothing to change.",
    "variant",
)


def with_gains_folded(trace: Trace) -> Trace:
    """In place: the product becomes a copy."""
    for product in (node for node in trace.nodes if node.op == "mul" and len(node.sources) == 1):
        gain, way = next((each for each in product.parents if each.weighty), None), product.sources
        while _passes_a_gain_on(way[0]) and way[0].sources:
            way = [way[0].sources[0], *way]
        is_alone = all(len([each for each in node.children if each.is_real]) == 1 for node in way)
        if gain and gain.size > 1 and gain.size == gain.value.shape[-1] and way[0].op == "linear" and is_alone:
            _fold(way, gain, product)
    return trace


def _passes_a_gain_on(node: Node) -> bool:
    return node.op in KEEPS_VALUES or (node.op in ("mul", "div") and len(node.parents) == 1)


def _fold(way: list[Node], gain: Node, product: Node) -> None:
    linear, by = way[0], gain.value.flatten()
    source, weight, bias = linear.argument(0, "input"), linear.argument(1, "weight"), linear.argument(2, "bias")
    if not weight.weighty or weight.value.shape[:1] != by.shape or way[-1].value.shape != product.value.shape:
        return
    values = {linear: linear.value * by}
    for node in way[1:]:
        values[node] = rerun(node, values)
    if not torch.allclose(values[way[-1]], product.value, 1e-12, 0):  # the features have left the last axis
        return
    gained = [
        Node(each.value * by.view(-1, *[1] * (each.value.ndim - 1)), linear.index - 0.5, FOLDED, (each, gain))
        for each in (weight, bias)
        if each
    ]
    for node in gained:
        node.weighty, node.place = True, product.place
    for node, value in values.items():
        node.value = value
    linear.args, linear.kwargs = (source, *gained), {}
    linear.parents = linear.args
    product.op, product.function, product.kwargs = "clone", torch.clone, {}
    product.args = product.parents = (way[-1],)

"""Each query also meets a vector for its distance to the key, as in Shaw et al., Transformer-XL and the Conformer."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.causes import design
from ....core.formula import Step, Weights, distances
from ....core.weights import Slot
from ....tracing.graph import Node, ancestors, piece
from ....tracing.ops import KEEPS_VALUES, PRODUCTS, REARRANGES
from ....tracing.trace import Trace
from ..part import Deviation, Found, Unknown
from .bias import by_distance
from .cut import AttentionCut
from .features import Features
from .grid import Weighing
from .operands import coordinates

RELATIVE = design("scores.relative", "Each query is also multiplied by a vector for its distance to the key.")
TABLE = "relative"  # the operation of those vectors
TO_THE_SOFTMAX = KEEPS_VALUES | REARRANGES | {"add", "mul", "div", "gather", "masked_fill", "where"}


@dataclass(frozen=True)
class Relative(Step):
    """`relative.weight` is [distance, head, feature + 1], with a bias last. Past its ends, the last row goes on."""

    nearest: int

    def on_products(self, weights: Weights, products: Tensor, q: Tensor, k: Tensor) -> Tensor:
        table = weights["relative.weight"]
        place = (distances(*products.shape[2:]) - self.nearest).clamp(0, len(table) - 1)
        each_distance = torch.einsum("bhqf,dhf->bhqd", F.pad(q, (0, 1), value=1), table)
        return products + each_distance.gather(-1, place.expand_as(products)) + (k @ weights["relative.bias"]).mT


def with_relative_tables_fixed(trace: Trace) -> Trace:
    """In place: vectors that meet the queries on their way to a softmax are no projection's weight."""
    for softmax in (node for node in trace.nodes if node.op == "softmax" and node.streams):
        way = ancestors(softmax.sources, lambda node: bool(node.streams) and node.op in TO_THE_SOFTMAX)
        products = {each for node in way for each in node.sources if each.op in PRODUCTS}
        with_tables = [each for each in products if (len(each.sources), len(each.parents)) == (1, 2)]
        for product in with_tables if any(len(each.sources) == 2 for each in products) else ():
            (old,) = (each for each in product.parents if each not in product.sources)
            product.swap(old, Node(old.value, old.index, TABLE))
    return trace


def has_relative_term(cut: AttentionCut) -> bool:
    return any(each.op == TABLE for node in cut.core for each in node.parents)


def read_relative(cut: AttentionCut, features: Features, weighing: Weighing, seen: Tensor, scale: float) -> Found:
    """The scores are replayed on queries that hold one feature each. `scale` is the factor on their products."""
    starts = [first.node for first in cut.firsts]
    feature, sizes = coordinates(cut)[2], [each.size for each in starts]
    whole = piece(starts, weighing.logits.nodes, cut.unbiased)

    def logits(ones: Tensor) -> Tensor:
        given = torch.isin(feature, ones).double().split(sizes)
        values = whole(*(each.view(start.value.shape) for each, start in zip(given, starts, strict=True)))
        return weighing.logits.read(values, 0.0).masked_fill(~seen, 0)[:1] / scale

    resting = logits(feature[:0])
    nearest, constant = by_distance(resting, seen[:1])
    vectors = torch.stack([by_distance(logits(each) - resting, seen[:1])[1] for each in features.projected["q"].T], -1)
    if len(vectors.unique(dim=0)) < min(len(vectors), 3):
        raise Unknown("vectors for the queries that do not follow the distance to the key")
    bias = torch.stack([(logits(each) - resting)[0, :, 0, :1] for each in features.projected["k"].T], 1)
    slots = {"relative.weight": Slot((torch.cat([vectors, constant[..., None]], -1),)), "relative.bias": Slot((bias,))}
    deviation, facts = Deviation(RELATIVE, nodes=weighing.scoring.nodes), {"positions": "a vector for each distance"}
    return Found([deviation], steps=(Relative(nearest),), slots=slots, facts=facts)

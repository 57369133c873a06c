"""Read a traced call as x W^T + b, however it is spelt."""

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.case import Sizes
from ...core.compare import difference
from ...core.weights import Slot
from ...tracing.graph import Node, descendants, replay
from ...tracing.ops import DROPOUTS, KEEPS_VALUES, PICKS, PRODUCTS, REPEATS
from .axes import Axes, layout_of
from .products import product_of
from .slots import slot_of, vector_slot

WEIGHTED = PRODUCTS | {"linear", "addmm", "conv1d", "tensordot", "grouped_mm"}


@dataclass(frozen=True)
class Operands:
    source: Node
    features: Axes  # the source's axes that are summed over
    weight: Node
    inward: Axes  # the weight's
    bias: Node | None


@dataclass(frozen=True, eq=False)
class Projection:
    node: Node
    source: Node
    rows: Tensor  # [batch, length, features] of indices into the flattened source
    layout: Tensor  # the same for the result
    weight: Node | None = None  # None where attention takes an input unprojected
    inward: Axes = ()
    bias: Node | None = None
    biased: Node | None = None  # the sum, where the bias is added by a call of its own

    @property
    def x(self) -> Tensor:
        return self.source.value.flatten()[self.rows]

    @property
    def output(self) -> Tensor:
        output = self.node.value.flatten()[self.layout]
        return output + self.bias.value.flatten().repeat(self.repeats) if self.bias and self.biased else output

    @property
    def width(self) -> int:
        return self.layout.shape[-1]

    @property
    def nodes(self) -> list[Node]:
        return [node for node in (self.weight and self.node, self.biased) if node]

    @property
    def repeats(self) -> int:
        """More than one where a head-sized weight is applied to every head."""
        return self.rows.shape[-1] // self.arranged(self.weight.value).shape[1] if self.weight else 1

    def arranged(self, weight: Tensor) -> Tensor:
        """[out, in]."""
        moved = weight.movedim(self.inward, tuple(range(-len(self.inward), 0)))
        return moved.reshape(-1, math.prod(weight.shape[axis] for axis in self.inward))

    def slots(self, role: str) -> dict[str, Slot]:
        slots = {}
        if self.weight:
            slot = slot_of(self.weight)
            if self.repeats > 1:
                slot = slot.arranged(lambda index: torch.block_diag(*[self.arranged(index) + 1] * self.repeats) - 1)
            elif self.inward != (1,) or self.weight.value.ndim != 2:
                slot = slot.arranged(self.arranged)
            slots[f"{role}.weight"] = slot
        if self.bias:
            slots[f"{role}.bias"] = vector_slot(self.bias, self.repeats)
        return slots


def is_weighted(node: Node) -> bool:
    return node.op in WEIGHTED and any(_is_weight(parent) and parent.value.ndim > 1 for parent in node.parents)


def become_linear(node: Node, source: Node, weight: Node, bias: Node | None = None) -> None:
    """In place, as if that call had been traced."""
    node.op, node.function, node.kwargs, node.which = "linear", F.linear, {}, 0
    node.args = node.parents = tuple(each for each in (source, weight, bias) if each)
    source.children += [node]


def unprojected(node: Node, sizes: Sizes) -> Projection | None:
    layout = layout_of(node, sizes)
    return None if layout is None else Projection(node, node, layout, layout)


def as_projection(node: Node, sizes: Sizes) -> Projection | None:
    operands = operands_of(node)
    if not (operands and operands.weight.weighty and operands.weight.value.ndim > 1):
        return None
    if operands.bias and not operands.bias.weighty:
        return None
    inward = tuple(axis % operands.weight.value.ndim for axis in operands.inward)
    plain = node.op == "conv1d" or (node.op not in ("einsum", "tensordot") and operands.weight.value.ndim == 2)
    source, features = (operands.source, operands.features) if plain else _before_repeating(operands)
    if (rows := layout_of(source, sizes, features)) is None:
        return None
    projection = Projection(node, source, rows, rows, operands.weight, inward, operands.bias)
    layout = layout_of(node, sizes, features) if plain else _measured_layout(projection)
    if layout is None or layout.shape[:2] != rows.shape[:2]:
        return None
    return _with_later_bias(replace(projection, layout=layout))


def operands_of(node: Node) -> Operands | None:
    if node.op in ("linear", "conv1d"):
        x, weight, bias = node.argument(0, "input"), node.argument(1, "weight"), node.argument(2, "bias")
        if node.op == "linear":
            return Operands(x, (-1,), weight, (-1,), bias)
        pointwise = weight.value.shape[1:] == (x.value.shape[-2], 1)
        return Operands(x, (-2,), weight, (1, 2), bias) if pointwise else None
    if node.op == "addmm" and len(node.args) == 3:
        return Operands(node.args[1], (-1,), node.args[2], (-2,), node.args[0])
    if node.op == "grouped_mm":
        return Operands(node.args[0], (-1,), node.args[1], (-2,), node.argument(3, "bias"))
    if node.op == "tensordot":
        dims = node.argument(2, "dims", 2)
        left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
        return Operands(node.args[0], tuple(left), node.args[1], tuple(right), None)
    if node.op in PRODUCTS and (product := product_of(node)) and product.summed:
        product = product.swapped() if _is_weight(product.operands[0]) else product
        features, inward = (tuple(map(labels.index, product.summed)) for labels in product.labels[:2])
        return Operands(product.operands[0], features, product.operands[1], inward, None)
    return None


def _is_weight(node: Node) -> bool:
    """Also rows of a weight that the input has picked."""
    while node.op in KEEPS_VALUES | PICKS:
        node = node.parents[0]
    return node.weighty


def _before_repeating(operands: Operands) -> tuple[Node, Axes]:
    """Weights that are stored per head may each get a copy of the input."""
    source = operands.source
    while source.op in KEEPS_VALUES | REPEATS:
        repeated, source = source.op in REPEATS, source.parents[0]
        if repeated:
            return source, (-1,)
    return operands.source, operands.features


def _measured_layout(projection: Projection) -> Tensor | None:
    """On a random input all results differ, so their ranks tell which is which."""
    assert projection.weight
    source, weight = projection.source, projection.arranged(projection.weight.value)
    if projection.rows.shape[-1] % weight.shape[1]:
        return None
    noise = torch.randn(source.value.shape, generator=torch.Generator().manual_seed(0))
    actual = replay(projection.node, {source: noise}).flatten()
    expected = F.linear(noise.flatten()[projection.rows].unflatten(-1, (-1, weight.shape[1])), weight).flatten(2)
    if actual.numel() != expected.numel():
        return None
    layout = actual.argsort()[expected.flatten().argsort().argsort()].view(expected.shape)
    return layout if difference(actual[layout], expected) < 1e-12 else None


def _with_later_bias(projection: Projection) -> Projection:
    moved = descendants([projection.node], lambda node: node is projection.node or node.op in KEEPS_VALUES - DROPOUTS)
    for total in (child for node in moved for child in node.children if child.op == "add" and not projection.bias):
        for bias in (each.parents[0] if each.op in REPEATS else each for each in total.parents):
            if bias.weighty and bias.size * projection.repeats == projection.width:
                return replace(projection, bias=bias, biased=total)
    return projection

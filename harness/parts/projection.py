"""Read a traced call as x W^T + b, however it is spelt, and find which parameter entries W and b are."""

import functools
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.case import Sizes
from ..core.weights import Slot
from ..tracing.trace import Node, ancestors, replay

Axes = tuple[int, ...]


def canonical(node: Node, sizes: Sizes, features: Axes | None = None) -> Tensor | None:
    """A traced tensor as [batch, length, features], if its shape shows those axes."""
    value, lengths = node.value, (sizes.length, sizes.memory_length)
    if value.ndim < 2:
        return None
    if features is None:
        others = [axis for axis, size in enumerate(value.shape) if size not in (1, sizes.batch, *lengths)]
        features = (others[0],) if len(others) == 1 else (-1,)
    value = value.movedim(features, tuple(range(-len(features), 0))).flatten(-len(features))
    if sizes.batch == 1 and 1 not in value.shape[:-1]:
        value = value[None]
    for length in lengths:
        leading = list(value.shape[:-1])
        if sizes.batch in leading:
            batch = leading.index(sizes.batch)
            leading[batch] = 0
            if length in leading:
                return value.movedim((batch, leading.index(length)), (0, 1)).flatten(2)
    for length in lengths:
        if len(value) == sizes.batch * length:  # rows were flattened: an earlier shape shows their order
            while node.parents and len(node.value) == len(value):
                node = max(node.parents, key=lambda parent: (bool(parent.streams), parent.index))
            if len(node.value) == length:
                return value.reshape(length, sizes.batch, -1).transpose(0, 1)
            return value.reshape(sizes.batch, length, -1)
    return None


@dataclass(eq=False)
class Projection:
    node: Node
    source: Node
    x: Tensor  # [batch, length, features]
    weight: Node | None = None  # None where attention takes an input unprojected
    inward: Axes = ()  # the weight's input axes
    bias: Node | None = None

    def arranged(self, weight: Tensor) -> Tensor:
        """[out, in]."""
        moved = weight.movedim(self.inward, tuple(range(-len(self.inward), 0)))
        return moved.reshape(-1, math.prod(weight.shape[axis] for axis in self.inward))

    @property
    def repeats(self) -> int:
        """More than one where a head-sized weight is applied to every head."""
        return (
            self.x.shape[-1] // math.prod(self.weight.value.shape[axis] for axis in self.inward) if self.weight else 1
        )

    @functools.cached_property
    def output(self) -> Tensor:
        if self.weight is None:
            return self.x
        bias = None if self.bias is None else self.bias.value.flatten()
        return F.linear(self.x.unflatten(-1, (self.repeats, -1)), self.arranged(self.weight.value), bias).flatten(2)

    @property
    def width(self) -> int:
        if self.weight is None:
            return self.x.shape[-1]
        return self.weight.value.numel() * self.repeats**2 // self.x.shape[-1]

    def repeats_call(self, other: "Projection") -> bool:
        if not (self.weight and other.weight and torch.equal(self.x, other.x)):
            return False
        return torch.equal(self.weight.value, other.weight.value)

    def slots(self) -> dict[str, Slot | None]:
        """None for a weight that is computed from parameters rather than picked out of them."""
        slots: dict[str, Slot | None] = {}
        if self.weight:
            slot = slot_of(self.weight)
            if slot and (self.inward != (1,) or self.weight.value.ndim != 2 or self.repeats > 1):
                blocks = [self.arranged(slot.positions()) + 1] * self.repeats
                slot = Slot(slot.parameters, torch.block_diag(*blocks) - 1)
            slots["weight"] = slot
        if self.bias:
            slots["bias"] = vector_slot(self.bias, self.repeats)
        return slots


def slot_of(node: Node) -> Slot | None:
    """Found by replaying the node's history on parameters that hold their own positions."""
    if node.parameter is not None:
        return Slot((node.parameter,))
    roots = {each: each.parameter for each in ancestors([node]) if each.parameter is not None}
    counts = [root.value.numel() for root in roots]
    pieces = torch.arange(1, sum(counts) + 1, dtype=torch.float64).split(counts)
    index = replay(node, {root: piece.view(root.value.shape) for root, piece in zip(roots, pieces, strict=True)}) - 1
    if not bool(((index >= -1) & (index < sum(counts))).all()):
        return None
    slot = Slot(tuple(roots.values()), index.int())
    if not torch.equal(slot.read(), node.value):
        return None
    parameter, first = slot.parameters[0], int(index.flatten()[0])
    if len(roots) == 1 and first >= 0 and parameter.shape[1:] == index.shape[1:]:
        start = first // parameter[0].numel()
        rows = Slot.rows(parameter, start, start + len(index))
        return rows if torch.equal(rows.read(), node.value) else slot
    return slot


def vector_slot(node: Node, repeats: int = 1) -> Slot | None:
    slot = slot_of(node)
    if slot is None or (len(slot.shape) == 1 and repeats == 1):
        return slot
    return Slot(slot.parameters, slot.positions().flatten().repeat(repeats))


def as_projection(node: Node, sizes: Sizes) -> Projection | None:
    operands = _operands(node)
    if operands is None:
        return None
    first, second, bias = operands
    (source, features), (weight, inward) = (first, second) if first[0].streams else (second, first)
    if not (weight.weighty and weight.value.ndim > 1) or (bias and not bias.weighty):
        return None
    if (x := canonical(source, sizes, features)) is None:
        return None
    projection = Projection(node, source, x, weight, tuple(axis % weight.value.ndim for axis in inward), bias)
    fits = node.value.numel() == x.shape[0] * x.shape[1] * projection.width
    return projection if fits else None


def _operands(node: Node) -> tuple[tuple[Node, Axes], tuple[Node, Axes], Node | None] | None:
    """Both operands of a product, each with the axes that are summed over, and the bias."""
    if node.op in ("linear", "conv1d"):
        x, weight, bias = node.argument(0, "input"), node.argument(1, "weight"), node.argument(2, "bias")
        if node.op == "linear":
            return (x, (-1,)), (weight, (-1,)), bias
        pointwise = weight.value.shape[1:] == (x.value.shape[-2], 1)
        return ((x, (-2,)), (weight, (1, 2)), bias) if pointwise else None
    if node.op in ("matmul", "addmm") and len(node.args) == 2 + (node.op == "addmm"):
        return (node.args[-2], (-1,)), (node.args[-1], (-2,)), node.args[0] if node.op == "addmm" else None
    if node.op == "tensordot":
        dims = node.argument(2, "dims", 2)
        left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
        return (node.args[0], tuple(left)), (node.args[1], tuple(right)), None
    if node.op == "einsum" and len(node.parents) == 2 and isinstance(node.args[0], str):
        terms, _, result = node.args[0].replace(" ", "").partition("->")
        if len(labels := terms.split(",")) != 2:
            return None
        live = labels[0] if node.parents[0].streams else labels[1]
        summed = [
            label
            for label in live
            if label.isalpha() and label in labels[0] and label in labels[1] and label not in result
        ]

        def axes(term: str) -> Axes:
            return tuple(term.index(a) - (len(term) if "." in term[: term.index(a)] else 0) for a in summed)

        return ((node.parents[0], axes(labels[0])), (node.parents[1], axes(labels[1])), None) if summed else None
    return None

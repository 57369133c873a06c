"""Follow each vector's row and position through a pass, for tensors whose shape no longer shows them."""

import torch
from torch import Tensor

from ...tracing.graph import Node, ancestors, rerun
from ...tracing.ops import PRODUCTS, REARRANGES
from .products import product_of

ROW = 2**20  # a label is 1 + ROW * row + position, and 0 where there is none
MOVES = REARRANGES | {"roll", "flip"}
ON_FEATURES = {"linear": -1, "addmm": -1, "conv1d": -2, "conv2d": -3}  # with the axis of the features


def labels_of(node: Node) -> Tensor | None:
    """Shaped like the node's value. None once positions have been mixed."""
    for each in ancestors([node], lambda each: bool(each.streams) and each.labels is None):
        found = _labels(each)
        each.labels = torch.empty(0) if found is None else found
    return _known(node)


def by_place(value: Tensor, labels: Tensor) -> Tensor | None:
    """The value as [batch, length, features], if each position has as many entries as any other."""
    labels, order = labels.flatten().sort(stable=True)
    places, counts = labels.unique_consecutive(return_counts=True)
    batch, length = int(places[-1]) // ROW + 1, int(places[-1]) % ROW
    is_whole = len(places) == batch * length and places[0] > 0 and bool((counts == counts[0]).all())
    return value.flatten()[order].view(batch, length, -1) if is_whole else None


def in_order(batch: int, length: int) -> Tensor:
    return 1.0 + ROW * torch.arange(batch, dtype=torch.float64)[:, None] + torch.arange(length)


def _known(node: Node) -> Tensor | None:
    return node.labels if node.labels is not None and node.labels.numel() else None


def _labels(node: Node) -> Tensor | None:
    shape = node.value.shape
    if not node.op:
        return in_order(*shape[:2])[..., None].expand(shape) if len(shape) == 3 else None
    known = {each: labels for each in node.sources if (labels := _known(each)) is not None}
    if not (known and node.is_real and node.size) or len(known) < len(node.sources):
        return None
    if node.op in MOVES:
        others = {each: torch.zeros_like(each.value) for each in node.parents if each.is_real}
        return rerun(node, others | {each: labels.contiguous() for each, labels in known.items()})
    if node.op in PRODUCTS and len(known) > 1:
        return _of_the_left(node, known)
    labels = max(known.values(), key=Tensor.numel)
    axis = ON_FEATURES.get(node.op, -1 if node.op in PRODUCTS else None)
    if axis is not None or labels.numel() > node.size:  # a projection, or a statistic of the features
        first = labels.narrow(axis or -1, 0, 1)
        labels = first if bool((labels == first).all()) else torch.empty(0)
    fits = labels.ndim == len(shape) and all(own in (1, size) for own, size in zip(labels.shape, shape, strict=True))
    return labels.expand(shape) if fits else None


def _of_the_left(node: Node, known: dict[Node, Tensor]) -> Tensor | None:
    """A score belongs to its query, and so does a weighted sum."""
    if (product := product_of(node)) is None:
        return None
    left, _, result = product.indices()
    rows = known[product.operands[0]].flatten()[left]
    if not bool((rows == rows[..., :1]).all()):
        return None
    return torch.zeros(node.size).index_put_((result,), rows[..., :1].expand_as(result)).view(node.value.shape)

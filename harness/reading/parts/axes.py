"""Find the batch, the positions and the features among the axes of a traced tensor."""

from dataclasses import replace

import torch
from torch import Tensor

from ...core.case import Sizes
from ...tracing.graph import Node
from .places import by_place, labels_of

Axes = tuple[int, ...]


def canonical(node: Node, sizes: Sizes, features: Axes | None = None, value: Tensor | None = None) -> Tensor | None:
    """A traced tensor as [batch, length, features], if its shape shows those axes or its history does.

    A `value` of the same shape is arranged in its stead.
    """
    value = node.value if value is None else value
    shown, lengths = _by_shape(replace(node, value=value), sizes, features), (sizes.length, sizes.memory_length)
    counts = [node.value.shape.count(size) for size in (sizes.batch, *lengths)]
    is_plain = node.value.ndim < 4 and max(counts) < 2 and sum(map(node.value.shape.count, {*lengths})) < 2
    if (shown is not None and is_plain) or (labels := labels_of(node)) is None:
        return shown
    if features:
        value, labels = (each.movedim(features, tuple(range(-len(features), 0))) for each in (value, labels))
    followed = by_place(value, labels)
    return followed if followed is not None and len(followed) == sizes.batch and followed.size(1) in lengths else shown


def _by_shape(node: Node, sizes: Sizes, features: Axes | None) -> Tensor | None:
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


def layout_of(node: Node, sizes: Sizes, features: Axes | None = None) -> Tensor | None:
    """[batch, length, features] of indices into the flattened tensor."""
    return canonical(node, sizes, features, torch.arange(node.size).view(node.value.shape))

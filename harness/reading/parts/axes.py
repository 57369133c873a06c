"""Find the batch, the positions and the features among the axes of a traced tensor."""

from dataclasses import replace

import torch
from torch import Tensor

from ...core.case import Sizes
from ...tracing.graph import Node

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


def layout_of(node: Node, sizes: Sizes, features: Axes | None = None) -> Tensor | None:
    """[batch, length, features] of indices into the flattened tensor."""
    return canonical(replace(node, value=torch.arange(node.size).view(node.value.shape)), sizes, features)

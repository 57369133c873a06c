"""Measure where each entry of the queries, keys and values comes from: which row, position and projected feature."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from ....tracing.graph import Node, piece
from ....tracing.origins import Origins, origins_of
from ..part import Unknown
from .cut import AttentionCut


@dataclass(frozen=True)
class Rows:
    """Vectors as a product takes them: [n, row], where n counts its independent blocks. -1 stands for none."""

    batch: Tensor
    position: Tensor
    columns: Origins  # [n, row, feature]: among the features of all first projections, end to end
    whole: bool  # whether each vector comes from a single position

    @property
    def real(self) -> Tensor:
        return self.batch >= 0

    @property
    def width(self) -> int:
        return self.columns.index.shape[2]

    @property
    def head(self) -> Tensor:
        """A number that is the same for vectors of the same features."""
        index = self.columns.index.flatten(2)
        lowest = index.masked_fill(index < 0, 2**30).amin(-1)
        return (lowest * 2**30 + index.amax(-1)).masked_fill(~self.real, -1)

    @property
    def features(self) -> Tensor:
        used: Tensor = self.columns.index.unique()
        return used[used >= 0]


def measure(cut: AttentionCut, nodes: Sequence[Node], skipped: Mapping[Node, Node]) -> list[Origins]:
    """For each node, where its flattened entries come from among the first projections' flattened results."""
    starts = [first.node for first in cut.firsts]
    origins = origins_of(piece(starts, nodes, skipped).flat, sum(start.size for start in starts))
    if origins is None:
        raise Unknown("queries, keys or values that are not linear in their projections")
    ends = list(accumulate((node.size for node in nodes), initial=0))
    return [origins[start:end] for start, end in zip(ends, ends[1:], strict=False)]


def rows_of(cut: AttentionCut, origins: Sequence[Origins], indices: Sequence[Tensor]) -> Rows:
    """`indices` arranges each site's operand as [n, row, feature]."""
    arranged = [each[index] for each, index in zip(origins, indices, strict=True)]
    index, factor = stacked([each.index for each in arranged], -1), stacked([each.factor for each in arranged], 0)
    batch, position, column = (F.pad(table, (0, 1), value=-1)[index] for table in coordinates(cut))
    own_batch, own_position = (each.flatten(2).amax(-1) for each in (batch, position))
    agree = (batch == own_batch[..., None, None]) & (position == own_position[..., None, None])
    return Rows(
        own_batch, own_position, replace(arranged[0], index=column, factor=factor), bool((agree | (index < 0)).all())
    )


def coordinates(cut: AttentionCut) -> Tensor:
    """[3, entry]: the row, position and feature of each entry of the first projections' flattened results."""
    tables, features = [], 0
    for first in cut.firsts:
        table = torch.empty(3, first.node.size, dtype=torch.long)
        grid = torch.stack(torch.meshgrid(*map(torch.arange, first.layout.shape), indexing="ij")).flatten(1)
        table[:, first.layout.flatten()] = grid + torch.tensor([[0], [0], [features]])
        tables.append(table)
        features += first.width
    return torch.cat(tables, 1)


def stacked(tensors: Sequence[Tensor], fill: float) -> Tensor:
    """The blocks of all sites, one after the other, filled up to the largest."""
    if len(tensors) == 1:
        return tensors[0]
    largest = [max(sizes) for sizes in zip(*(each.shape[1:] for each in tensors), strict=True)]
    room = [
        [by for most, size in zip(largest[::-1], x.shape[::-1], strict=False) for by in (0, most - size)]
        for x in tensors
    ]
    return torch.cat([F.pad(each, pad, value=fill) for each, pad in zip(tensors, room, strict=True)])


def is_constant(values: Tensor, real: Tensor) -> bool:
    """Along the last axis, among the real entries."""
    return bool(((values == values.masked_fill(~real, -1).amax(-1, keepdim=True)) | ~real).all())

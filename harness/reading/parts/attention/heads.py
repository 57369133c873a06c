"""How the projections are split into heads: each block of a product should hold one head of one sentence."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ....core.causes import Cause
from ....tracing.origins import Origins
from .operands import Rows, is_constant

OBSERVED = "Observed by following each entry from its projection to the product."

SPLIT = Cause(
    "attention.head-split",
    "Heads are split {in a way that mixes positions, rows or features}.",
    "Each head should get one slice of the features of every position.",
    "Reshape to [batch, length, heads, head width], then transpose; undo both in reverse to merge.",
    at=("view", "reshape"),
)
AXIS = Cause(
    "attention.axis",
    "Attention runs across {another axis}, not along the sentence.",
    "Each position should attend to the positions of its own row.",
    "Bring the positions to the axis that the product expects; torch.nn's modules need `batch_first=True`.",
    at=("matmul", "einsum"),
    explains=("mask.ignored", "mask.padding-unmasked", "unchecked.mask", "attention.equal-lengths"),
)
POOLED = Cause(
    "attention.heads-share-scores",
    "The scores of all heads are {pooled}, so every head attends alike.",
    "Each head should score the keys on its own slice.",
    "Split Q and K into heads before their product, and keep the head axis through the softmax.",
    at=("sum", "mean", "matmul", "einsum"),
)
HEAD_COUNT = Cause(
    "attention.head-count",
    "It computes with {another number of heads than it states}.",
    "The features should be cut into as many heads as it was built for.",
    "Reshape to [batch, length, heads, head width], in that order.",
    at=("view", "reshape", "unflatten"),
    explains=("attention.other-scale", "attention.scale"),
    local=True,
)
BY_RESHAPE = "by a reshape with no transpose, which mixes positions with features"
ACROSS_ROWS = "in another order of batch and heads for each operand, which mixes rows of the batch"


@dataclass(frozen=True)
class Heads:
    """The queries and keys of a sound split, as [batch, head, position, feature]. Keys go by the query's head."""

    of_row: Tensor  # [n, query row]: its head
    queries: Origins
    keys: Origins
    key_of: Tensor  # [head]: the number of its key head

    @property
    def count(self) -> int:
        return len(self.key_of)


def split_fault(rows: Rows) -> tuple[Cause, str] | None:
    """Of keys or values."""
    one_row, one_head, one_position = (is_constant(each, rows.real) for each in (rows.batch, rows.head, rows.position))
    several = bool((rows.real.sum(1) > 1).any())
    if not rows.whole:
        return SPLIT, BY_RESHAPE
    if one_row and one_head:
        return None
    if several and one_position and (one_head or one_row):
        return AXIS, "the rows of the batch" if one_head else "the heads of one position"
    return SPLIT, "as if the axes stood in another order, which mixes rows of the batch" if one_head else BY_RESHAPE


def read_heads(q: Rows, k: Rows) -> Heads | tuple[Cause, str]:
    if problem := split_fault(k) or (None if q.whole else (SPLIT, BY_RESHAPE)):
        return problem
    batch, key_head = k.batch.amax(1, keepdim=True), k.head.amax(1, keepdim=True)
    if bool((q.real & (q.batch != batch)).any()):
        return SPLIT, ACROSS_ROWS
    pairs = torch.stack([key_head.expand_as(q.head), q.head], -1)
    heads, number = pairs[q.real].unique(dim=0, return_inverse=True)  # in the order of their keys
    if len(heads[:, 1].unique()) < len(heads):
        return SPLIT, BY_RESHAPE
    if len(q.features) < len(heads) * q.width:
        return SPLIT, "into slices that overlap"
    of_row = torch.full_like(q.head, -1).masked_scatter(q.real, number)
    key_of = heads[:, 0].unique(return_inverse=True)[1]
    return Heads(of_row, _by_head(q, of_row, len(heads)), _keys_by_head(k, key_of), key_of)


def _by_head(rows: Rows, head: Tensor, heads: int) -> Origins:
    shape = int(rows.batch.max()) + 1, heads, int(rows.position.max()) + 1, *rows.columns.index.shape[2:]
    where = rows.batch[rows.real], head[rows.real], rows.position[rows.real]
    own = rows.columns[rows.real]
    return Origins(torch.full(shape, -1).index_put_(where, own.index), torch.zeros(shape).index_put_(where, own.factor))


def _keys_by_head(k: Rows, key_of: Tensor) -> Origins:
    number = torch.searchsorted(k.head[k.real].unique(), k.head)
    return _by_head(k, number, int(key_of.max()) + 1)[:, key_of]

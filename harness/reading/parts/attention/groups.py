"""Query heads that share keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ....core.causes import Cause, design
from ....tracing.graph import Node
from ..part import Deviation, Found, fault

GROUPED = design("attention.grouped", "Query heads share keys and values: {several read the same}.")
MISMATCHED = Cause(
    "groups.keys-and-values-differ",
    "Keys and values are shared out to the groups in different orders, so a head weighs another group's values.",
    "Query heads that share a key should share its value.",
    "Repeat keys and values in the same way, with `repeat_interleave`.",
    at=("repeat", "repeat_interleave", "expand"),
    local=True,
)
UNEVEN = Cause(
    "groups.key-heads-unused",
    "Some key heads serve no group: {the query heads read only some of them}.",
    "Each key head should serve an equal share of the query heads.",
    "Give query head h the key head `h // (heads // key_heads)`.",
    at=("repeat", "repeat_interleave", "expand", "getitem"),
    local=True,
)
SUMMED = Cause(
    "groups.scores-summed",
    "The scores of a group's query heads are {pooled} before the softmax, so they all attend alike.",
    "Each query head should weigh the shared keys by its own scores.",
    "Keep the axis of the group's members through the softmax.",
    at=("sum", "mean", "einsum"),
    local=True,
)


def read_groups(queries: Tensor, keys: Tensor, values: Tensor, nodes: Sequence[Node]) -> tuple[Tensor, Found]:
    """From each query head's features [head, feature]. Also returns the heads that stand for their groups."""
    key_of, value_of = (numbered(each) for each in (keys, values))
    heads, groups = len(keys), int(key_of.max()) + 1
    each_head, plain = torch.arange(heads), f"{heads} head{'s' * (heads > 1)}"
    if groups == heads == int(value_of.max()) + 1:
        return each_head, Found(facts={"heads": plain})
    words = f"{plain} of {keys.shape[1]} share {groups} key{'s' * (groups > 1)}"
    tiled = not torch.equal(queries[:, 0].argsort(), each_head)
    found = Found([Deviation(GROUPED, words)], facts={"heads": words})
    found += Found(conventions={"groups": "tiled" if tiled else "neighbouring heads"})
    if groups == int(value_of.max()) + 1 and not torch.equal(key_of, value_of):
        observed = f"Observed: the heads read the keys {key_of.tolist()} and the values {value_of.tolist()}."
        return each_head, found + fault(MISMATCHED, "", nodes, observed)
    if heads % groups or not torch.equal(value_of, each_head // (heads // groups)):
        return each_head, found  # the formula then holds a copy for each query head
    return each_head[:: heads // groups], found + Found(fields={"key_heads": groups})


def numbered(features: Tensor) -> Tensor:
    """Heads with the same features get the same number, counted in order of appearance."""
    numbers: dict[tuple[int, ...], int] = {}
    return torch.tensor([numbers.setdefault(tuple(head), len(numbers)) for head in features.tolist()])

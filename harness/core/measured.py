"""What was measured inside one attention, for the clauses about today's designs."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Measured:
    name: str
    key_of: tuple[int, ...]  # for each query head, the key head that it reads
    value_of: tuple[int, ...]
    reaches: tuple[Tensor, ...]  # [query, key], True where a key gets weight; one for each way of calling it
    window: int | None = None  # the keys that a query is meant to see, itself included
    turns: tuple[Tensor, Tensor] | None = None  # of a head's queries and keys: [position, final feature, feature]

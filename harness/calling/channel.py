"""A channel is one mask argument: its axes, what its entries mean, and which of a case's masks it carries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.case import SITES, Case, additive, blocked, future

# Axes: b is the batch, h the heads, q the queries and k the keys. "b" alone holds lengths.
FULL: tuple[str, ...] = ("b 1 q k", "b q k", "b h q k", "bh q k", "q k b")
PADDING: tuple[str, ...] = ("b k", "b 1 1 k", "b 1 k", "b", "k b", "1 k b")
PAIRS: tuple[str, ...] = ("q k", "1 q k", "1 1 q k")
WORDS = {"b": "batch", "h": "head", "bh": "batch x head", "q": "query", "k": "key", "1": "1"}
BLOCKED, ATTEND, ADDITIVE, ONES, ZEROS = CODES = "True = blocked", "True = attend", "added", "1 = attend", "1 = blocked"
OPPOSITE = {BLOCKED: ATTEND, ATTEND: BLOCKED, ADDITIVE: ONES, ONES: ADDITIVE}


@dataclass(frozen=True)
class Channel:
    site: str
    axes: str
    code: str
    heads: int = 1
    padding: bool = False
    pairs: bool = False
    causal: bool = False  # the module drops its own causal mask when it is given one

    def __str__(self) -> str:
        if self.axes == "b":
            return "lengths"
        return f"{self.code}, [{', '.join(WORDS[axis] for axis in self.axes.split())}]"

    def is_needed(self, case: Case) -> bool:
        return (self.padding and SITES[self.site][1] in case.padding) or (self.pairs and self.site in case.pairs)

    def hidden(self, case: Case) -> Tensor:
        """[batch, 1, query, key], True where blocked."""
        carried = case.with_masks(case.padding if self.padding else None, case.pairs if self.pairs else None)
        hidden = blocked(carried.bias(self.site))
        return hidden | future(*hidden.shape[2:]) if self.causal else hidden

    def __call__(self, case: Case) -> Tensor:
        hidden = self.hidden(case)
        if self.axes == "b":
            return (~hidden[:, 0, 0]).sum(-1)
        batch, _, queries, keys = hidden.shape
        sizes = {"b": batch, "h": self.heads, "bh": batch * self.heads, "q": queries, "k": keys, "1": 1}
        hidden = hidden.expand(-1, self.heads, -1, -1)[tuple(slice(None if a in self.axes else 1) for a in "bhqk")]
        hidden = hidden.movedim(0, -1) if self.axes.endswith("b") else hidden
        hidden = hidden.reshape([sizes[axis] for axis in self.axes.split()]).contiguous()
        if self.code == ADDITIVE:
            return additive(hidden)
        mask = ~hidden if self.code in (ATTEND, ONES) else hidden
        return mask.to(torch.float64 if self.code in (ONES, ZEROS) else torch.bool)

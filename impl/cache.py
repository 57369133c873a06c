"""The key-value cache: a decoder projects each position once, however many later words attend to it."""

import torch
from torch import Tensor, nn


class Cache:
    """The keys and values that each attention module has projected so far, for one batch of sentences."""

    def __init__(self) -> None:
        self.seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # each [batch, heads, key, head_dim]

    def length(self, attention: nn.Module) -> int:
        """How many positions `attention` has seen."""
        return self.seen[attention][0].size(2) if attention in self.seen else 0

    def extend(self, attention: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append new positions, and return all of them."""
        if attention in self.seen:
            old_k, old_v = self.seen[attention]
            k, v = torch.cat([old_k, k], dim=2), torch.cat([old_v, v], dim=2)
        self.seen[attention] = k.contiguous(), v.contiguous()  # every later step reads them
        return self.seen[attention]

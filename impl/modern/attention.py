"""Causal attention with rotary positions and grouped keys:

head_h = softmax(rotate(Q_h) rotate(K_g)^T / sqrt(head_width) + mask) V_g,  where g = h // (heads / key_heads)
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from ..cache import Cache
from .config import Config


def rotate(
    x: Float[Tensor, "*heads length head_width"], positions: Int[Tensor, " length"], base: float
) -> Float[Tensor, "*heads length head_width"]:
    """Turn each pair of features (m, m + half) by the angle position * base^(-m / half)."""
    first, second = x.chunk(2, dim=-1)
    half = first.size(-1)
    # Not a stored table, which would be cast with the model: bfloat16 cannot tell position 256 from 257.
    precise = torch.promote_types(x.dtype, torch.float32)
    frequencies = base ** (-torch.arange(half, dtype=precise, device=x.device) / half)
    angles = positions[:, None] * frequencies  # [length, half]
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).to(x.dtype)


def blocked_keys(positions: Tensor, keys: int, window: int | None, key_padding_mask: Tensor | None) -> Tensor:
    """True where a query may not see a key. It broadcasts to [batch, heads, query, key]."""
    distance = positions[:, None] - torch.arange(keys, device=positions.device)
    blocked = distance < 0
    if window is not None:
        blocked = blocked | (distance >= window)
    if key_padding_mask is not None:
        # A padded query keeps its own key, as a softmax over no keys is NaN.
        blocked = blocked | (key_padding_mask[:, None, None, :] & (distance != 0))
    return blocked


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.query = nn.Linear(config.width, config.heads * config.head_width, bias=False)
        self.key = nn.Linear(config.width, config.key_heads * config.head_width, bias=False)
        self.value = nn.Linear(config.width, config.key_heads * config.head_width, bias=False)
        self.out = nn.Linear(config.heads * config.head_width, config.width, bias=False)

    def forward(
        self,
        x: Float[Tensor, "batch length width"],
        key_padding_mask: Bool[Tensor, "batch key"] | None = None,
        cache: Cache | None = None,
    ) -> Float[Tensor, "batch length width"]:
        config = self.config
        start = 0 if cache is None else cache.length(self)
        positions = start + torch.arange(x.size(1), device=x.device)

        q = rotate(self.split_heads(self.query(x)), positions, config.rotary_base)  # [batch, heads, query, head_width]
        k = rotate(self.split_heads(self.key(x)), positions, config.rotary_base)  # [batch, key_heads, key, head_width]
        v = self.split_heads(self.value(x))
        if cache is not None:
            k, v = cache.extend(self, k, v)
        group = config.heads // config.key_heads
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)

        scores = q @ k.mT / config.head_width**0.5  # [batch, heads, query, key]
        blocked = blocked_keys(positions, k.size(2), config.window, key_padding_mask)
        heads = scores.masked_fill(blocked, -torch.inf).softmax(dim=-1) @ v
        output: Tensor = self.out(heads.transpose(1, 2).flatten(2))
        return output

    def split_heads(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.config.head_width)).transpose(1, 2)

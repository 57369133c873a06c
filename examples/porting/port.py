"""A port of it: fused projections, neighbouring rotary pairs and other names. Two of its defaults are wrong."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS, WIDTH, HEAD, HEADS, KEY_HEADS, HIDDEN = 50, 32, 8, 4, 2, 48


class Block(nn.Module):
    def __init__(self, base: float, eps: float) -> None:
        super().__init__()
        self.base = base
        self.ln_1, self.ln_2 = nn.RMSNorm(WIDTH, eps), nn.RMSNorm(WIDTH, eps)
        self.wqkv, self.wo = nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD, False), nn.Linear(WIDTH, WIDTH, False)
        self.w13, self.w2 = nn.Linear(WIDTH, 2 * HIDDEN, False), nn.Linear(HIDDEN, WIDTH, False)

    def rotate(self, x: Tensor) -> Tensor:
        angles = torch.arange(x.size(2))[:, None] * self.base ** -(torch.arange(0, HEAD, 2) / HEAD)
        a, b = x[..., ::2], x[..., 1::2]
        return torch.stack([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1).flatten(3)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.wqkv(self.ln_1(x)).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        heads = F.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.wo(heads.transpose(1, 2).flatten(2))
        gate, up = self.w13(self.ln_2(x)).chunk(2, -1)
        return x + self.w2(F.silu(gate) * up)


class Port(nn.Module):
    def __init__(self, base: float = 10_000, eps: float = 1e-5) -> None:
        super().__init__()
        self.wte = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(base, eps), Block(base, eps))
        self.ln_f, self.head = nn.RMSNorm(WIDTH, eps), nn.Linear(WIDTH, WORDS, False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.ln_f(self.blocks(self.wte(tokens))))

"""A small language model as it was first written: three projections, sequence first, and True for a padded word."""

import torch
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.w_q, self.w_k, self.w_v, self.w_o = (nn.Linear(width, width) for _ in range(4))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        q, k, v = (w(x).unflatten(-1, (self.heads, -1)).permute(1, 2, 0, 3) for w in (self.w_q, self.w_k, self.w_v))
        scores = q @ k.mT / q.size(-1) ** 0.5  # [batch, heads, query, key]
        hidden = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        if padding is not None:
            hidden = hidden | padding[:, None, None, :]
        weights = self.dropout(scores.masked_fill(hidden, -1e9).softmax(-1))
        return self.w_o((weights @ v).permute(2, 0, 1, 3).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention = Attention(width, heads, dropout)
        self.linear1, self.linear2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, padding: Tensor | None = None) -> Tensor:
        x = self.norm1(x + self.attention(x, padding))
        return self.norm2(x + self.linear2(self.linear1(x).relu()))


class Model(nn.Module):
    def __init__(self, words: int = 20, width: int = 16, heads: int = 2, depth: int = 2, dropout: float = 0.1) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(words, width), nn.Embedding(64, width)
        self.layers = nn.ModuleList(Layer(width, heads, dropout) for _ in range(depth))
        self.generator = nn.Linear(width, words)

    def forward(self, ids: Tensor, padding: Tensor | None = None) -> Tensor:
        """`ids` is [length, batch] and `padding` is [batch, length]."""
        x = self.embedding(ids) + self.positions(torch.arange(len(ids)))[:, None]
        for layer in self.layers:
            x = layer(x, padding)
        return self.generator(x)

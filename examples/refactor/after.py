"""The same model after a refactor: one fused projection, torch's kernel, batch first, and True for a real word."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, eps: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
        self.ln_1, self.ln_2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, visible, self.dropout if self.training else 0.0)
        x = self.ln_1(x + self.proj(heads.transpose(1, 2).flatten(2)))
        return self.ln_2(x + self.mlp(x))


class Model(nn.Module):
    def __init__(
        self, words: int = 20, width: int = 16, heads: int = 2, depth: int = 2, dropout: float = 0.1, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.wpe, self.wte = nn.Parameter(torch.randn(1, 64, width)), nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width, heads, dropout, eps) for _ in range(depth))
        self.head = nn.Linear(width, words)

    def forward(self, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Both are [batch, length]."""
        length = tokens.size(1)
        visible = torch.ones(length, length, dtype=torch.bool).tril()
        if attention_mask is not None:
            visible = visible & attention_mask[:, None, None, :]
        x = self.wpe[:, :length] + self.wte(tokens)
        for block in self.blocks:
            x = block(x, visible)
        return self.head(x)

"""A small decoder in the style of Llama: separate projections, grouped keys, and rotary pairs in halves."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORDS, WIDTH, HEAD, HEADS, KEY_HEADS, HIDDEN = 50, 32, 8, 4, 2, 48


def rotate(x: Tensor) -> Tensor:
    angles = torch.arange(x.size(2))[:, None] * 500_000 ** -(torch.arange(0, HEAD, 2) / HEAD)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.input_norm, self.mlp_norm = nn.RMSNorm(WIDTH, 1e-6), nn.RMSNorm(WIDTH, 1e-6)
        self.q_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.k_proj, self.v_proj = (nn.Linear(WIDTH, KEY_HEADS * HEAD, bias=False) for _ in range(2))
        self.gate_proj, self.up_proj = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.input_norm(x)
        q, k, v = (w(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for w in (self.q_proj, self.k_proj, self.v_proj))
        heads = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + self.o_proj(heads.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down_proj(F.silu(self.gate_proj(normed)) * self.up_proj(normed))


class Llama(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.norm, self.lm_head = nn.RMSNorm(WIDTH, 1e-6), nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lm_head(self.norm(self.layers(self.embed_tokens(ids))))

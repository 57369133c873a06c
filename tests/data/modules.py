"""Small modules for the tests of `record`, `verify` and `transfer`."""

import runpy
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

EXAMPLES = Path(__file__).parents[2] / "examples" / "refactor"


def Before():
    return runpy.run_path(str(EXAMPLES / "before.py"))["Model"](depth=1)


def After(**options):
    return runpy.run_path(str(EXAMPLES / "after.py"))["Model"](depth=1, **options)


class Fused(nn.Module):
    """Self-attention on one input, batch first."""

    def __init__(self, width=8, heads=2, dropout=0.0, bias=True):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = nn.Linear(width, 3 * width, bias), nn.Linear(width, width)

    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)

    def attend(self, x, visible=None):
        heads = F.scaled_dot_product_attention(*self.split(x), visible, self.dropout * self.training)
        return self.out(heads.transpose(1, 2).flatten(2))

    def forward(self, x, mask=None):
        return self.attend(x, None if mask is None else mask[:, None, None, :])


class Unmasked(Fused):
    def forward(self, x):
        return self.attend(x)


class Deaf(Fused):
    def forward(self, x, mask=None):
        return self.attend(x)


class Rotary(Fused):
    base = 10000

    def split(self, x):
        q, k, v = super().split(x)
        half = q.size(-1) // 2
        angle = torch.arange(q.size(-2))[:, None] / self.base ** (torch.arange(half) / half)

        def turned(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)

        return turned(q), turned(k), v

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


class Rippled(Fused):
    """A design that has no formula."""

    speed = 1.0

    def split(self, x):
        q, k, v = super().split(x)
        return q + (self.speed * q).sin(), k, v


class Filled(Fused):
    """Hides padding with a finite number."""

    def __init__(self, fill=-1e9):
        super().__init__()
        self.fill = fill

    def attend(self, x, visible=None):
        q, k, v = self.split(x)
        scores = q @ k.mT / q.size(-1) ** 0.5
        scores = scores if visible is None else scores.masked_fill(~visible, self.fill)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Peeking(Unmasked):
    """Sees the future in training."""

    def is_causal(self):
        return not self.training

    def forward(self, x):
        heads = F.scaled_dot_product_attention(*self.split(x), is_causal=self.is_causal())
        return self.out(heads.transpose(1, 2).flatten(2))


class Causal(Peeking):
    def is_causal(self):
        return True


class Layer(nn.Module):
    def __init__(self, activation=F.relu, norm=nn.LayerNorm, attention=Unmasked):
        super().__init__()
        self.attention, self.activation = attention(), activation
        self.up, self.down, self.first, self.second = nn.Linear(8, 12), nn.Linear(12, 8), norm(8), norm(8)

    def feed_forward(self, x):
        return self.down(self.activation(self.up(x)))

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.feed_forward(self.second(x))


class NormOnOutputs(Layer):
    def forward(self, x):
        x = x + self.first(self.attention(x))
        return x + self.second(self.feed_forward(x))


def Rms():
    """Its eps follows the dtype."""
    return Layer(norm=nn.RMSNorm)


def Llama():
    return runpy.run_path(str(EXAMPLES.parent / "porting" / "original.py"))["Llama"]()


def Port(base=500_000, eps=1e-6):
    return runpy.run_path(str(EXAMPLES.parent / "porting" / "port.py"))["Port"](base, eps)


def LlamaLayer():
    """Rotary, grouped and gated."""
    return Llama().layers[0]

"""A small decoder with a cache of returned tuples. `fault` names one line to get wrong."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEADS, HEAD, DEPTH, CONTEXT = 37, 16, 2, 8, 2, 48


def rotate(x, positions):
    angles = positions[..., None] * 100.0 ** -torch.linspace(0, 1, HEAD // 2)
    cos, sin = angles.cos().unsqueeze(-3), angles.sin().unsqueeze(-3)
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Attention(nn.Module):
    def __init__(self, fault="", scheme="rotary", window=None, fused=False):
        super().__init__()
        self.fault, self.scheme, self.window, self.fused = fault, scheme, window, fused
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def project(self, x, positions):
        q, k, v = (each(x).unflatten(-1, (HEADS, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        if self.scheme != "rotary":
            return q, k, v
        return rotate(q, positions), rotate(k, torch.arange(x.size(1)) if self.fault == "key at 0" else positions), v

    def join(self, k, v, past):
        """The keys and values to attend to, and those to keep."""
        if past is None:
            return (k, v), (k, v)
        old_k, old_v = past[::-1] if self.fault == "swapped" else past
        if self.fault == "rotated twice":
            old_k = rotate(old_k, torch.arange(old_k.size(2)))
        keys = torch.cat([k, old_k] if self.fault in ("new first", "keys reversed") else [old_k, k], 2)
        values = torch.cat([v, old_v] if self.fault == "new first" else [old_v, v], 2)
        kept = {
            "keeps the new only": (k, v),
            "appends twice": (torch.cat([keys, k], 2), torch.cat([values, v], 2)),
            "values scaled": (keys, values / 2),
        }
        return (k, v) if self.fault == "never read" else (keys, values), kept.get(self.fault, (keys, values))

    def attend(self, q, k, v, real=None, start=None):
        new, total = q.size(2), k.size(2)
        start = total - new if start is None else start
        gap = torch.arange(start, start + new)[:, None] - torch.arange(total)
        seen = gap >= 0
        if self.window and not (start and self.fault == "window dropped"):
            seen &= gap < self.window
        if start:
            seen = {
                "top left": torch.ones_like(seen).tril(),
                "no mask with a cache": torch.ones_like(seen),
                "past masked": seen & (torch.arange(total) >= start),
                "square mask": torch.ones(new, new).bool().tril(),
            }.get(self.fault, seen)
        if real is not None and not (start and self.fault == "padding forgotten"):
            seen = seen & (real[:, None, None].bool() | (gap == 0))
        if self.fault == "bias from 0":
            gap = (gap - start).abs()
        bias = -gap * torch.tensor([0.5, 0.25])[:, None, None] * (self.scheme == "alibi")
        bias = torch.where(seen, bias, -torch.inf)
        if self.fused:
            heads = F.scaled_dot_product_attention(q, k, v, bias)
        else:
            heads = (q @ k.mT / HEAD**0.5 + bias).softmax(-1) @ v
        heads = heads.squeeze(2) if self.fault == "squeezed" else heads
        return self.out(heads.permute(0, 2, 1, 3).flatten(2))

    def forward(self, x, past=None):
        start = 0 if past is None or self.fault == "positions restart" else past[0].size(2)
        q, k, v = self.project(x, torch.arange(start, start + x.size(1)))
        used, kept = self.join(k, v, past)
        return self.attend(q, *used), kept


class Layer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attention, self.a, self.b = Attention(**options), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.ff = nn.Sequential(nn.Linear(WIDTH, 24), nn.ReLU(), nn.Linear(24, WIDTH))

    def finish(self, x, attended):
        x = x + attended
        return x + self.ff(self.b(x))

    def forward(self, x, layer_past=None):
        attended, kept = self.attention(self.a(x), layer_past)
        return self.finish(x, attended), kept


class Body(nn.Module):
    """Everything but `forward`."""

    def __init__(self, fault="", scheme="rotary", **options):
        super().__init__()
        self.fault, self.block_size = fault, CONTEXT
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Embedding(CONTEXT, WIDTH) if scheme == "learned" else None
        self.layers = nn.ModuleList(Layer(fault=fault, scheme=scheme, **options) for _ in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def embed(self, ids, positions):
        return self.words(ids) if self.places is None else self.words(ids) + self.places(positions)

    def run(self, ids, past=None, real=None, start=None, positions=None):
        past = past or [None] * DEPTH
        if start is None:
            start = 0 if past[0] is None or self.fault == "positions restart" else past[0][0].size(2)
        if positions is None:
            positions = torch.arange(start, start + ids.size(1)) - (start > 0 and self.fault == "one early") * 1
        x, kept = self.embed(ids, positions), []
        for number, layer in enumerate(self.layers):
            q, k, v = layer.attention.project(layer.a(x), positions)
            used, keep = layer.attention.join(k, v, past[0 if self.fault == "first layer's cache" else number])
            x = layer.finish(x, layer.attention.attend(q, *used, real))
            kept.append(keep)
        return self.head(x if start and self.fault == "last norm skipped" else self.norm(x)), kept


class Plain(Body):
    def forward(self, ids):
        return self.run(ids)[0]


class Tuples(Body):
    def forward(self, ids, attention_mask=None, past_key_values=None, use_cache=False):
        logits, kept = self.run(ids, past_key_values, attention_mask)
        return (logits, kept) if use_cache else logits

"""Transformers in other people's styles. Each takes `slip`, the name of one mistake or design to build in."""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, VOCABULARY = 16, 2, 30


def sinusoid(length, width, base=10000):
    angle = torch.arange(length)[:, None] / base ** (torch.arange(0, width, 2) / width)
    return torch.stack([angle.sin(), angle.cos()], -1).flatten(1)


class Attention(nn.Module):
    """Named Linears, batch first, 1 = attend."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.n_heads = slip, HEADS
        keys = WIDTH // HEADS if slip == "grouped" else WIDTH
        self.wo, self.wv, self.wk, self.wq = (nn.Linear(WIDTH, size) for size in (WIDTH, keys, keys, WIDTH))

    def forward(self, v, k, q, mask=None):
        head = HEADS if self.slip == "heads swapped" else WIDTH // HEADS
        q, k, v = (x.unflatten(-1, (-1, head)).transpose(1, 2) for x in (self.wq(q), self.wk(k), self.wv(v)))
        if self.slip == "rotary":
            q, k = (self.rotate(x) for x in (q, k))
        if self.slip == "cosine":
            q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        scores = q @ k.mT / (3.3 if self.slip == "odd scale" else math.sqrt(head))
        if self.slip == "alibi":
            scores = scores - (torch.arange(q.size(2))[:, None] - torch.arange(k.size(2))).abs() / 4
        if self.slip == "capped":
            scores = 2 * torch.tanh(scores / 2)
        if self.slip == "squared":
            scores = scores * scores
        if self.slip == "mask added":
            scores = scores + mask
        elif mask is not None:
            scores = scores.masked_fill(mask == 0, -100 if self.slip == "fill -100" else -1e9)
        weights = scores.softmax(-1) * (0.9 if self.slip == "gain" else 1)
        return self.wo((weights @ v).transpose(1, 2).flatten(2)), weights

    def rotate(self, x):
        sin, cos = sinusoid(*x.shape[2:]).unflatten(1, (-1, 2)).unbind(-1)
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Norm(nn.Module):
    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.gain = slip, nn.Parameter(torch.ones(1 if slip == "one gain" else WIDTH))

    def forward(self, x):
        x = x.float() if self.slip == "rms" else x - x.mean(-1, keepdim=True)
        return self.gain * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 3e-4)


class Block(nn.Module):
    """Pre-norm, with cross-attention if it is given a memory."""

    def __init__(self, slip=None, cross=False):
        super().__init__()
        self.slip, self.own, self.cross = slip, Attention(slip), Attention() if cross else None
        self.norms = nn.ModuleList(Norm(slip) for _ in range(2 + cross))
        self.up, self.down = nn.Linear(WIDTH, 48 if slip == "gated" else 24), nn.Linear(24, WIDTH)

    def forward(self, x, mask, memory=None, memory_mask=None):
        h = self.norms[0](x)
        attended = self.own(x if self.slip == "raw values" else h, h, h, mask)[0]
        if self.slip == "parallel":
            return x + attended + self.feed(self.norms[1](x))
        before, x = x, x * attended if self.slip == "residual multiplied" else x + attended
        if self.cross:
            x = x + self.cross(memory, memory, self.norms[2](x), mask if self.slip == "wrong mask" else memory_mask)[0]
        if self.slip == "mixed norms":
            return self.norms[1](x + self.feed(x))
        fed = self.feed(self.norms[1](before if self.slip == "stale input" else x))
        return x if self.slip == "result dropped" else x + fed

    def feed(self, x):
        activations = {
            "gated": F.glu,
            "leaky": lambda x: F.leaky_relu(x, 0.15),
            "own activation": lambda x: x * x.sin(),
            "gelu twice": lambda x: F.gelu(F.gelu(x)),
            "rescaled": lambda x: F.relu(x) * 0.9,
            "written in place": lambda x: x.sigmoid().mul_(x),
        }
        return self.down(activations.get(self.slip, F.silu)(self.up(x)))


class Translator(nn.Module):
    """Builds its own masks from the pad id."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.pad_idx = slip, 5
        self.source, self.target = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.register_buffer("table", sinusoid(40, WIDTH))
        self.encoder, self.decoder = Block(), Block(slip, cross=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, src, tgt):
        pad = 0 if self.slip == "wrong pad id" else self.pad_idx
        src_mask, tgt_mask = ((ids != pad)[:, None, None] for ids in (src, tgt))
        past = torch.ones(tgt.size(1), tgt.size(1), dtype=torch.bool).tril()
        joined = {"not causal": tgt_mask, "joined by or": tgt_mask | past}.get(self.slip, tgt_mask & past)
        src_mask = ~src_mask if self.slip == "inverted" else src_mask
        memory = self.encoder(self.embed(self.source, src), None if self.slip == "encoder unmasked" else src_mask)
        logits = self.head(self.decoder(self.embed(self.target, tgt), joined, memory, src_mask))
        return logits.log_softmax(1) if self.slip == "softmax over time" else logits

    def embed(self, embedding, ids):
        rows = self.table[: 2 * ids.size(1) : 2] if self.slip == "every second row" else self.table[: ids.size(1)]
        return embedding(ids) * (WIDTH if self.slip == "scaled by the width" else math.sqrt(WIDTH)) + rows


class LanguageModel(nn.Module):
    """Fused, causal and tied, with learned positions."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip = slip
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, ids, labels=None):
        x = self.words(ids) + self.places(ids if self.slip == "places by id" else torch.arange(ids.size(1)))
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        causal = {"not causal": False, "causal in training": self.training}.get(self.slip, True)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2))
        x = x + self.mlp(x)
        return {"logits": (x.squeeze().flatten(0, 1) if self.slip == "squeezed" else x) @ self.words.weight.T}


class Classifier(nn.Module):
    """torch's layers, a mask argument, segment ids and a pooled output."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.words, self.segments = slip, nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(2, WIDTH)
        self.table = sinusoid(40, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 24, batch_first=slip != "sequence first")
        self.encoder = nn.TransformerEncoder(self.layer, 1, enable_nested_tensor=False)
        self.head, self.other_head = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, 2)

    def forward(self, ids, segment_ids, padding_mask=None):
        x = self.words(ids) + self.segments(segment_ids) + self.table[: ids.size(1)]
        x = self.encoder(x, src_key_padding_mask=padding_mask)
        return self.head(x.mean(1) if self.slip == "pools the padding" else x[:, 0]).softmax(-1)


class Lazy(nn.Module):
    """Lazy layers, lengths as the mask, and a mask that it cannot do without."""

    def __init__(self):
        super().__init__()
        self.projections = nn.ModuleList(nn.LazyLinear(WIDTH) for _ in range(4))

    def forward(self, queries, keys, lengths):
        q, k, v = (project(x) for project, x in zip(self.projections, (queries, keys, keys), strict=False))
        hidden = torch.arange(k.size(1)) >= lengths[:, None, None]
        return self.projections[3]((q @ k.mT / WIDTH**0.5).masked_fill(hidden, -1e6).softmax(-1) @ v)


class Unbatched(nn.Module):
    """One sentence, one head, bare parameters, no output projection."""

    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3, WIDTH, 8))

    def forward(self, x):
        q, k, v = (torch.mm(x, weight) for weight in self.weights)
        return torch.softmax(q @ k.T / 8**0.5, 1) @ v


class Features(nn.Module):
    """Float features in, a number out, and arguments passed on blindly."""

    def __init__(self):
        super().__init__()
        self.entry, self.block, self.head = nn.Linear(6, WIDTH), Block(), nn.Linear(WIDTH, 1)

    def forward(self, x, *rest):
        return self.head(self.block(self.entry(x) + sinusoid(x.size(1), WIDTH), *rest))


class Wrapped(nn.Module):
    """Takes its input in a dict."""

    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, batch):
        return self.block(batch["vectors"], None)


class Configured(nn.Module):
    """Needs an argument that nobody could guess."""

    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, x, mode, mask=None):
        return {"encode": self.block}[mode](x, mask)

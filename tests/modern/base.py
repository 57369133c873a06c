"""A decoder in the style of Llama, cut into steps that can be overridden one at a time."""

import torch
import torch.nn.functional as F
from torch import nn

WORDS, WIDTH, HEAD, HIDDEN, DEPTH = 53, 48, 16, 40, 2
EPS = 1e-6


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def distances(length):
    """[query, key]: how far each key lies before each query."""
    return torch.arange(length)[:, None] - torch.arange(length)


class Norm(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def normalise(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)

    def forward(self, x):
        return self.weight * self.normalise(x)


class Attention(nn.Module):
    """Between `project` and `merge`, tensors are [batch, head, position, feature]."""

    heads, key_heads, base = 6, 2, 10_000

    def __init__(self, layer):
        super().__init__()
        self.layer = layer
        self.o = linear(self.heads * HEAD, WIDTH)
        self.add_projections()
        self.prepare()

    def add_projections(self):
        self.q = linear(WIDTH, self.heads * HEAD)
        self.k = linear(WIDTH, self.key_heads * HEAD)
        self.v = linear(WIDTH, self.key_heads * HEAD)

    def prepare(self):
        """Adds whatever else a design holds."""

    def split(self, x):
        return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)

    def project(self, x):
        return self.split(self.q(x)), self.split(self.k(x)), self.split(self.v(x))

    def frequencies(self, x):
        return self.base ** (-torch.arange(0, x.size(-1), 2, dtype=torch.float64) / x.size(-1))

    def angles(self, x):
        precise = torch.promote_types(x.dtype, torch.float32)
        return torch.outer(torch.arange(x.size(-2), dtype=precise), self.frequencies(x).to(precise))

    def spread(self, angles):
        return torch.cat([angles, angles], -1)

    def table(self, x):
        angles = self.spread(self.angles(x))
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)

    def partner(self, x):
        first, second = x.chunk(2, -1)
        return torch.cat([-second, first], -1)

    def turn(self, x):
        cos, sin = self.table(x)
        return x * cos + self.partner(x) * sin

    def position(self, q, k):
        return self.turn(q), self.turn(k)

    def repeat(self, x):
        return x.repeat_interleave(self.heads // x.size(1), 1)

    def share(self, k, v):
        return self.repeat(k), self.repeat(v)

    def scores(self, q, k):
        return q @ k.transpose(-2, -1) * q.size(-1) ** -0.5

    def reach(self, distance):
        return distance >= 0

    def seen(self, length, attention_mask):
        """A padded query keeps its own key, so that no row is empty."""
        distance = distances(length)
        if attention_mask is None:
            return self.reach(distance)
        return self.reach(distance) & (attention_mask.bool()[:, None, None] | (distance == 0))

    def hide(self, scores, seen):
        return scores.masked_fill(~seen, -torch.inf)

    def weigh(self, scores):
        return scores.softmax(-1)

    def attend(self, q, k, v, attention_mask):
        k, v = self.share(k, v)
        return self.weigh(self.hide(self.scores(q, k), self.seen(q.size(2), attention_mask))) @ v

    def merge(self, heads, x):
        return heads.transpose(1, 2).flatten(2)

    def forward(self, x, attention_mask=None):
        q, k, v = self.project(x)
        q, k = self.position(q, k)
        return self.o(self.merge(self.attend(q, k, v, attention_mask), x))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)

    def activate(self, gate):
        return F.silu(gate)

    def combine(self, gate, up):
        return self.activate(gate) * up

    def forward(self, x):
        return self.down(self.combine(self.gate(x), self.up(x)))


class Experts(nn.Module):
    """Inside, the batch is one list of tokens. `shares` and `chosen` are [token, slot]."""

    count, top = 8, 3

    def __init__(self):
        super().__init__()
        self.router = linear(WIDTH, self.count)
        self.add_experts()
        self.prepare()

    def add_experts(self):
        self.experts = nn.ModuleList(FeedForward() for _ in range(self.count))

    def prepare(self):
        """Adds whatever else a design holds."""

    def rate(self, logits):
        return logits.softmax(-1)

    def choose(self, ratings):
        return ratings.topk(self.top)

    def rescale(self, shares):
        return shares / shares.sum(-1, keepdim=True)

    def expert(self, number, tokens, shares):
        return self.experts[number](tokens) * shares

    def mix(self, tokens, shares, chosen):
        output = torch.zeros_like(tokens)
        for number in range(self.count):
            rows, slots = torch.where(chosen == number)
            output.index_add_(0, rows, self.expert(number, tokens[rows], shares[rows, slots, None]))
        return output

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        shares, chosen = self.choose(self.rate(self.router(tokens)))
        return self.mix(tokens, self.rescale(shares), chosen).view_as(x)


class Layer(nn.Module):
    norms = 2

    def __init__(self, attention, feed_forward, norm):
        super().__init__()
        self.attention, self.feed_forward = attention, feed_forward
        for number in range(1, self.norms + 1):
            self.add_module(f"norm{number}", norm(WIDTH))

    def add(self, x, sublayer, norm):
        return x + sublayer(norm(x))

    def forward(self, x, attention_mask=None):
        x = self.add(x, lambda x: self.attention(x, attention_mask), self.norm1)
        return self.add(x, self.feed_forward, self.norm2)


class Model(nn.Module):
    def __init__(self, layer=Layer, attention=Attention, feed_forward=FeedForward, norm=Norm):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(layer(attention(number), feed_forward(), norm) for number in range(DEPTH))
        self.norm = norm(WIDTH)
        self.head = linear(WIDTH, WORDS)

    def embed(self, ids):
        return self.embedding(ids)

    def logits(self, x):
        return self.head(self.norm(x))

    def forward(self, input_ids, attention_mask=None):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x, attention_mask)
        return self.logits(x)

"""One small decoder in two styles, with a switch for each thing that a port may get wrong."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn

from transformer_spec.core.weights import randomise

WIDTH, HEAD, HEADS, KEY_HEADS, HIDDEN = 16, 4, 4, 2, 24


@dataclass(frozen=True)
class Config:
    # The style.
    fused: bool = False
    interleaved: bool = False
    tiled: bool = False
    # The function.
    words: int = 29
    context: int = 0  # of learned positions, which then replace the rotary ones
    first_position: int = 0
    depth: int = 2
    base: float = 500_000
    turned: int = HEAD
    turns_keys: bool = True
    eps: float = 1e-6
    centred: bool = False
    one_plus: bool = False
    scale: float = HEAD**-0.5
    cap: float = 0
    causal: bool = True
    peeks: bool = False  # in training
    windows: tuple = (0, 0)
    qk_norm: str = ""  # "before" or "after" the rotation
    bias: bool = False
    activation: object = F.silu
    wiring: str = "pre"
    word_scale: float = 1
    final_norm: bool = True
    head: str = "own"  # or "tied", or none
    logit_cap: float = 0
    dropout: float = 0  # that is on in eval mode too


class Norm(nn.Module):
    def __init__(self, config, width=WIDTH):
        super().__init__()
        self.config, self.weight = config, nn.Parameter(torch.zeros(width) if config.one_plus else torch.ones(width))

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) if self.config.centred else x
        gain = 1 + self.weight if self.config.one_plus else self.weight
        return x * (x.square().mean(-1, keepdim=True) + self.config.eps).rsqrt() * gain


class Attention(nn.Module):
    def __init__(self, config, window):
        super().__init__()
        self.config, self.window, self.widths = config, window, [HEAD * n for n in (HEADS, KEY_HEADS, KEY_HEADS)]
        if config.fused:
            self.qkv = nn.Linear(WIDTH, sum(self.widths), config.bias)
        else:
            self.q, self.k, self.v = (nn.Linear(WIDTH, width, config.bias) for width in self.widths)
        self.out = nn.Linear(WIDTH, WIDTH, False)
        if config.qk_norm:
            self.q_norm, self.k_norm = Norm(config, HEAD), Norm(config, HEAD)

    def turn(self, x):
        config = self.config
        if config.context:
            return x
        x, rest = x.split([config.turned, HEAD - config.turned], -1)
        angles = torch.arange(x.size(2))[:, None] * config.base ** -(torch.arange(0, config.turned, 2) / config.turned)
        a, b = (x[..., ::2], x[..., 1::2]) if config.interleaved else x.chunk(2, -1)
        pair = a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()
        return torch.cat([torch.stack(pair, -1).flatten(3) if config.interleaved else torch.cat(pair, -1), rest], -1)

    def forward(self, x):
        config = self.config
        projected = self.qkv(x).split(self.widths, -1) if config.fused else (self.q(x), self.k(x), self.v(x))
        q, k, v = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in projected)
        q, k = (self.q_norm(q), self.k_norm(k)) if config.qk_norm == "before" else (q, k)
        q, k = self.turn(q), self.turn(k) if config.turns_keys else k
        q, k = (self.q_norm(q), self.k_norm(k)) if config.qk_norm == "after" else (q, k)
        k, v = (each.repeat(1, 2, 1, 1) if config.tiled else each.repeat_interleave(2, 1) for each in (k, v))
        scores = q @ k.mT * config.scale
        scores = config.cap * (scores / config.cap).tanh() if config.cap else scores
        back = torch.arange(x.size(1))[:, None] - torch.arange(x.size(1))
        if config.causal and not (config.peeks and self.training):
            scores = scores.masked_fill((back < 0) | (back >= (self.window or x.size(1))), -torch.inf)
        return self.out((F.dropout(scores.softmax(-1), config.dropout) @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, config, window):
        super().__init__()
        self.config, self.attention = config, Attention(config, window)
        self.first, self.second, self.down = Norm(config), Norm(config), nn.Linear(HIDDEN, WIDTH, False)
        if config.fused:
            self.gate_up = nn.Linear(WIDTH, 2 * HIDDEN, False)
        else:
            self.gate, self.up = nn.Linear(WIDTH, HIDDEN, False), nn.Linear(WIDTH, HIDDEN, False)

    def feed_forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1) if self.config.fused else (self.gate(x), self.up(x))
        return self.down(self.config.activation(gate) * up)

    def forward(self, x):
        if self.config.wiring == "post":
            x = self.first(x + self.attention(x))
            return self.second(x + self.feed_forward(x))
        if self.config.wiring == "parallel":
            return x + self.attention(self.first(x)) + self.feed_forward(self.second(x))
        attended = x + self.attention(self.first(x))
        return attended + self.feed_forward(self.second(attended if self.config.wiring == "pre" else x))


class Decoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.words = config, nn.Embedding(config.words, WIDTH)
        self.places = nn.Embedding(config.context, WIDTH) if config.context else None
        self.layers = nn.Sequential(*(Layer(config, window) for window in config.windows[: config.depth]))
        self.norm = Norm(config) if config.final_norm else nn.Identity()
        self.head = nn.Linear(WIDTH, config.words, False) if config.head else nn.Identity()
        if config.head == "tied":
            self.head.weight = self.words.weight

    def forward(self, ids):
        config, x = self.config, self.words(ids)
        x = x * config.word_scale if config.word_scale != 1 else x
        x = x + self.places(torch.arange(ids.size(1)) + config.first_position) if self.places else x
        logits = self.head(self.norm(self.layers(x)))
        return config.logit_cap * (logits / config.logit_cap).tanh() if config.logit_cap else logits


def built(config, seed):
    module = Decoder(config)
    randomise(module.parameters(), seed)
    return module.eval()


def original(**changes):
    return built(Config(**changes), 1)


def port(**changes):
    return built(replace(Config(fused=True, interleaved=True, tiled=True), **changes), 2)

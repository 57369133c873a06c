"""The arithmetic of each stage, written out with no help from torch's Transformer classes.

A deviation is the same formula with one field replaced. Designs that torch.nn lacks are written in `parts/`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import additive

Weights = Mapping[str, Tensor]


def within(weights: Weights, stage: str) -> dict[str, Tensor]:
    return {role.removeprefix(f"{stage}."): value for role, value in weights.items() if role.startswith(f"{stage}.")}


def project(x: Tensor, weights: Weights, name: str) -> Tensor:
    """x W^T + b. A projection that a module lacks is the identity."""
    if f"{name}.weight" not in weights:
        return x
    return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)  # [batch, head, length, head width]


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)  # [batch, length, width]


def softmax(scores: Tensor, axis: int = -1) -> Tensor:
    """Zero, not NaN, where everything is blocked."""
    empty = scores.amax(axis, keepdim=True).isneginf()
    if not empty.any():
        return scores.softmax(axis)
    return scores.masked_fill(empty, 0).softmax(axis).masked_fill(empty, 0)


def unchanged(x: Tensor, *_: object) -> Tensor:
    return x


def distances(queries: int, keys: int, from_the_end: bool = False) -> Tensor:
    """[query, key]: how far back each key lies. `from_the_end` takes the queries for the last of the keys."""
    return torch.arange(queries)[:, None] + (keys - queries) * from_the_end - torch.arange(keys)


@dataclass(frozen=True)
class Reach:
    """The mask that an attention has built in."""

    causal: bool = True
    window: int | None = None  # a key is seen if it lies fewer than this many positions away
    chunk: int | None = None
    from_the_end: bool = False  # as when decoding with a cache
    windows: tuple[int, ...] = ()  # for each position of a plane, the window that it lies in
    plane: tuple[int, ...] = ()  # that plane's sides

    def __call__(self, queries: int, keys: int) -> Tensor:
        """[query, key], True where hidden."""
        back = distances(queries, keys, self.from_the_end)
        hidden = (back < 0) & self.causal
        if self.window:
            hidden |= back.abs() >= self.window
        if self.chunk:
            key = torch.arange(keys)
            hidden |= (key + back) // self.chunk != key // self.chunk
        if self.windows:
            hidden |= torch.tensor(self.windows)[:, None] != torch.tensor(self.windows)
        return hidden


class Step:
    """What a design adds to plain attention. It overrides the places where it acts; `name` is q, k or v."""

    def on_input(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return x

    def on_heads(self, weights: Weights, name: str, heads: Tensor) -> Tensor:
        return heads

    def on_products(self, weights: Weights, products: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return products

    def on_scores(self, weights: Weights, scores: Tensor) -> Tensor:
        return scores

    def on_shares(self, weights: Weights, shares: Tensor, scores: Tensor) -> Tensor:
        return shares

    def on_merged(self, weights: Weights, merged: Tensor, query_input: Tensor) -> Tensor:
        return merged


@dataclass(frozen=True)
class Attention:
    """softmax(Q K^T / sqrt(head width) + mask) V, for each head."""

    site: str
    heads: int
    built_in: Reach | None = None
    zero_key: bool = False  # torch's add_zero_attn
    scale: float | None = None
    key_heads: int | None = None  # if fewer than `heads`; each then serves a run of neighbouring query heads
    steps: tuple[Step, ...] = ()
    normalise: Callable[[Tensor], Tensor] = softmax
    gain: float = 1.0

    def mask(self, bias: Tensor) -> Tensor:
        if self.built_in is None:
            return bias
        return bias + additive(self.built_in(*bias.shape[-2:]), bias.dtype).to(bias.device)

    def __call__(self, weights: Weights, inputs: list[Tensor], bias: Tensor, dropout: float = 0.0) -> Tensor:
        q, k, v = (self._heads(weights, name, x) for name, x in zip("qkv", inputs, strict=True))
        scores = q @ k.mT
        for step in self.steps:
            scores = step.on_products(weights, scores, q, k)
        scores = scores * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        for step in self.steps:
            scores = step.on_scores(weights, scores)
        scores = scores + F.pad(self.mask(bias), (0, k.shape[2] - bias.shape[-1]))  # appended keys are never masked
        shares = self.normalise(scores)
        for step in self.steps:
            shares = step.on_shares(weights, shares, scores)
        merged = merge_heads(F.dropout(shares, dropout) @ v) * self.gain
        for step in self.steps:
            merged = step.on_merged(weights, merged, inputs[0])
        return project(merged, weights, "out")

    def _heads(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        """The queries, keys or values that each query head works with."""
        for step in self.steps:
            x = step.on_input(weights, name, x)
        x = project(x, weights, name)
        if f"{name}.extra" in weights:  # torch's add_bias_kv
            x = append(x, weights[f"{name}.extra"])
        if self.zero_key and name != "q":
            x = F.pad(x, (0, 0, 0, 1))
        count = self.heads if name == "q" else self.key_heads or self.heads
        heads = split_heads(x, count)
        for step in self.steps:
            heads = step.on_heads(weights, name, heads)
        return heads if count == self.heads else heads.repeat_interleave(self.heads // count, 1)


def append(sequence: Tensor, row: Tensor) -> Tensor:
    return torch.cat([sequence, row.expand(len(sequence), 1, -1)], 1)


@dataclass(frozen=True)
class FeedForward:
    """W2 activation(W1 x + b1) + b2."""

    activation: Callable[[Tensor], Tensor] = F.relu

    def __call__(self, weights: Weights, x: Tensor, dropout: float = 0.0) -> Tensor:
        hidden = self.activation(project(x, weights, "in"))
        return project(F.dropout(hidden, dropout), weights, "out")


@dataclass(frozen=True)
class Norm:
    """(x - mean) / sqrt(variance + eps) * gain + bias, over the features of each position."""

    eps: float = 1e-5
    axes: tuple[int, ...] = (-1,)
    correction: int = 0
    summed: bool = False
    centre: Callable[[Tensor, Tensor], Tensor] = torch.sub  # (x, mean)
    about_mean: bool = True
    spread: Callable[[Tensor, float], Tensor] = lambda variance, eps: (variance + eps).sqrt()
    affine: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda x, gain, bias: x * gain + bias
    times: float = 1.0

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        mean = x.mean(self.axes, keepdim=True)
        squares = (x - mean if self.about_mean else x).square().sum(self.axes, keepdim=True)
        variance = squares if self.summed else squares / (x.numel() // mean.numel() - self.correction)
        standard = self.centre(x, mean) / self.spread(variance, self.eps) * self.times
        return self.affine(standard, weights.get("weight", x.new_ones(())), weights.get("bias", x.new_zeros(())))


@dataclass(frozen=True)
class Sinusoid:
    """PE(p, 2i) = sin(p / base^(2i / width)) and PE(p, 2i + 1) = cos(the same)."""

    base: float = 10000.0
    first: int = 0  # the position of the first word
    halves: bool = False
    waves: tuple[Callable[[Tensor], Tensor], ...] = (torch.sin, torch.cos)
    exponent: Callable[[Tensor, Tensor, int], Tensor] = lambda channel, pair, width: 2 * pair / width
    angle: Callable[[Tensor, Tensor, float], Tensor] = lambda position, exponent, base: position / base**exponent
    gain: float = 1.0

    def __call__(self, length: int, width: int) -> Tensor:
        channel = torch.arange(width, dtype=torch.float64)
        half = (width + 1) // 2
        pair, second = (channel % half, channel >= half) if self.halves else (channel // 2, channel % 2 == 1)
        position = torch.arange(length, dtype=torch.float64)[:, None] + self.first
        angle = self.angle(position, self.exponent(channel, pair, width), self.base)
        return torch.where(second, self.waves[1](angle), self.waves[0](angle)) * self.gain


class PerPosition(Protocol):
    """A feed-forward of any design."""

    def __call__(self, weights: Weights, x: Tensor, dropout: float = 0.0) -> Tensor: ...


Form = Attention | Norm | PerPosition

"""The arithmetic of each stage, written out with no help from torch's Transformer classes.

Every step is a field, so that a deviation is the same formula with one field replaced.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .case import additive, future

Weights = Mapping[str, Tensor]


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
    empty = scores.isneginf().all(axis, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(axis).masked_fill(empty, 0)


def causal(queries: int, keys: int) -> Tensor:
    return future(queries, keys)


def causal_from_the_end(queries: int, keys: int) -> Tensor:
    """The queries are the last positions of the keys, as when decoding with a cache."""
    return future(queries, keys, 1 + keys - queries)


def unchanged(x: Tensor, *_: object) -> Tensor:
    return x


@dataclass(frozen=True)
class Attention:
    """softmax(Q K^T / sqrt(head width) + mask) V, for each head."""

    site: str
    heads: int
    built_in: Callable[[int, int], Tensor] | None = None
    zero_key: bool = False  # torch's add_zero_attn
    scale: float | None = None
    split_q: Callable[[Tensor, int], Tensor] = split_heads
    split_k: Callable[[Tensor, int], Tensor] = split_heads
    split_v: Callable[[Tensor, int], Tensor] = split_heads
    score: Callable[[Tensor, Tensor], Tensor] = lambda q, k: q @ k.mT
    place: Callable[[Tensor, int], Tensor] = unchanged  # (mask, heads)
    hide: Callable[[Tensor, Tensor, float], Tensor] = lambda scores, mask, fill: scores + mask
    fill: float = 0.0  # the constant that a faulty `hide` or `after` uses
    normalise: Callable[[Tensor], Tensor] = softmax
    after: Callable[[Tensor, Tensor, float], Tensor] = unchanged  # (weights, mask, fill)
    gather: Callable[[Tensor, Tensor], Tensor] = torch.matmul  # (weights, values)
    merge: Callable[[Tensor], Tensor] = merge_heads
    gain: float = 1.0

    def mask(self, bias: Tensor) -> Tensor:
        if self.built_in is None:
            return bias
        return bias + additive(self.built_in(*bias.shape[-2:]), bias.dtype).to(bias.device)

    def weights(self, q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
        q, k = self.split_q(q, self.heads), self.split_k(k, self.heads)
        mask = self.mask(bias)
        if extra := k.shape[2] - bias.shape[-1]:  # appended keys are never masked
            mask = F.pad(mask, (0, max(extra, 0)))
        mask = self.place(mask, self.heads)
        scores = self.score(q, k) * (q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        return self.after(self.normalise(self.hide(scores, mask, self.fill)), mask, self.fill)

    def context(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float = 0.0) -> Tensor:
        if self.zero_key:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        weights = F.dropout(self.weights(q, k, bias), dropout)
        return self.merge(self.gather(weights, self.split_v(v, self.heads))) * self.gain

    def __call__(self, weights: Weights, inputs: list[Tensor], bias: Tensor, dropout: float = 0.0) -> Tensor:
        q, k, v = (project(x, weights, name) for x, name in zip(inputs, "qkv", strict=True))
        if "k.extra" in weights:  # torch's add_bias_kv
            k, v = append(k, weights["k.extra"]), append(v, weights["v.extra"])
        return project(self.context(q, k, v, bias, dropout), weights, "out")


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

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        mean = x.mean(self.axes, keepdim=True)
        squares = (x - mean if self.about_mean else x).square().sum(self.axes, keepdim=True)
        variance = squares if self.summed else squares / (x.numel() // mean.numel() - self.correction)
        standard = self.centre(x, mean) / self.spread(variance, self.eps)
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


Form = Attention | FeedForward | Norm

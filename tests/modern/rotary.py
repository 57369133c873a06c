"""Sound rotary positions: pairings, shares and rescalings."""

import math

import torch

from . import reference
from .base import HEAD, Attention
from .entry import sound

CONTEXT, STRETCH = 64, 4  # the original context, and the factor by which a rescaling extends it


def plain(m):
    return 10_000 ** (-m / 8)


def turns(m):
    """How often pair m goes round within the original context."""
    return CONTEXT * plain(m) / (2 * math.pi)


def between(m, slowed):
    return plain(m) * (1 - min(max(slowed, 0), 1) * (1 - 1 / STRETCH))


@sound(pair=reference.neighbours)
class RotaryInterleaved(Attention):
    """Neighbouring features turn together."""

    def spread(self, angles):
        return angles.repeat_interleave(2, -1)

    def partner(self, x):
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


@sound(pair=reference.neighbours, tolerance=1e-5)
class RotaryComplex(Attention):
    """Neighbouring features are a complex number, which is multiplied in single precision."""

    def phases(self, angles):
        return torch.polar(torch.ones_like(angles), angles)

    def turn(self, x):
        pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.phases(self.angles(x).float())).flatten(-2).type_as(x)


@sound(pair=reference.neighbours)
class RotaryByMatrices(Attention):
    """Each pair is multiplied by its own 2 by 2 matrix, with einsum."""

    def turn(self, x):
        cos, sin = self.angles(x).cos(), self.angles(x).sin()
        matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2)).to(x.dtype)
        return torch.einsum("tmab,nhtmb->nhtma", matrices, x.unflatten(-1, (-1, 2))).flatten(-2)


@sound(pair=reference.neighbours)
class RotaryRegrouped(Attention):
    """Pairs are read as neighbours and written as halves, in queries and keys alike."""

    def turn(self, x):
        return super().turn(torch.cat([x[..., ::2], x[..., 1::2]], -1))


@sound(tolerance=1e-5)
class RotaryStoredTable(Attention):
    """Sines and cosines of 512 positions are stored in float32 buffers."""

    def prepare(self):
        angles = self.spread(self.angles(torch.empty(512, HEAD)))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def table(self, x):
        return self.cos[: x.size(-2)], self.sin[: x.size(-2)]


@sound(tolerance=2e-2)
class RotaryRoundedTable(Attention):
    """Sines and cosines of precise angles are rounded to bfloat16."""

    def table(self, x):
        return [each.bfloat16() for each in super().table(x)]


@sound(omega=lambda m, **_: -plain(m))
class RotaryBackwards(Attention):
    """Pairs turn the other way."""

    def partner(self, x):
        return -super().partner(x)


@sound(turning=6, omega=lambda m, **_: 10_000 ** (-m / 3))
class RotaryPartial(Attention):
    """Only the first six features of a head turn."""

    def turn(self, x):
        return torch.cat([super().turn(x[..., :6]), x[..., 6:]], -1)


@sound(omega=lambda m, **_: plain(m) if m < 2 else 0)
class RotaryProportional(Attention):
    """All but the two fastest pairs stand still."""

    def frequencies(self, x):
        return super().frequencies(x) * (torch.arange(HEAD // 2) < 2)


@sound(omega=lambda m, **_: plain(m) / STRETCH)
class RotaryLinear(Attention):
    """Positions are divided by a constant."""

    def angles(self, x):
        return super().angles(x) / STRETCH


@sound(omega=lambda m, length, **_: plain(m) * max(STRETCH * length / CONTEXT - STRETCH + 1, 1) ** (-m / 7))
class RotaryDynamic(Attention):
    """The base grows with the input, once that is longer than the original context."""

    def prepare(self):
        self.max_position_embeddings = CONTEXT

    def frequencies(self, x):
        excess = max(x.size(-2) / self.max_position_embeddings, 1)
        base = self.base * (STRETCH * (excess - 1) + 1) ** (HEAD / (HEAD - 2))
        return base ** (-torch.arange(0, HEAD, 2, dtype=torch.float64) / HEAD)


@sound(omega=lambda m, **_: between(m, (4 - turns(m)) / 3))
class RotaryLlama3(Attention):
    """Slow pairs are slowed further, fast ones are kept, and those between are blended."""

    def frequencies(self, x):
        usual = super().frequencies(x)
        kept = ((CONTEXT * usual / (2 * math.pi) - 1) / (4 - 1)).clamp(0, 1)
        return usual * (kept + (1 - kept) / STRETCH)


@sound(omega=lambda m, **_: between(m, math.log(32 / turns(m), 32)), factor=1 + 0.1 * math.log(STRETCH))
class RotaryYarn(Attention):
    """YaRN slows the pairs along a ramp, and lengthens sines and cosines by a constant."""

    def frequencies(self, x):
        low, high = (HEAD / 2 * math.log(CONTEXT / (2 * math.pi * count), self.base) for count in (32, 1))
        ramp = ((torch.arange(HEAD // 2, dtype=torch.float64) - low) / (high - low)).clamp(0, 1)
        return torch.lerp(super().frequencies(x), super().frequencies(x) / STRETCH, ramp)

    def table(self, x):
        return [each * (1 + 0.1 * math.log(STRETCH)) for each in super().table(x)]


@sound(omega=lambda m, length, **_: plain(m) / (1 + m * (0.5 if length > CONTEXT else 0.125)), factor=(4 / 3) ** 0.5)
class RotaryLongRope(Attention):
    """Each pair has its own divisor, and another one beyond the original context."""

    def prepare(self):
        self.original_max_position_embeddings = CONTEXT

    def frequencies(self, x):
        largest = 4.5 if x.size(-2) > self.original_max_position_embeddings else 1.875
        return super().frequencies(x) / torch.linspace(1, largest, HEAD // 2)

    def table(self, x):
        return [each * math.sqrt(1 + math.log(STRETCH) / math.log(CONTEXT)) for each in super().table(x)]


@sound(omega=lambda m, layer, **_: 10 ** (-m * (4 + 2 * layer) / 8))
class RotaryBaseByLayer(Attention):
    """The second layer has a base of a million."""

    def prepare(self):
        self.base = (10_000, 1_000_000)[self.layer]


@sound(omega=lambda m, layer, **_: plain(m) * (1 - layer))
class RotaryInSomeLayers(Attention):
    """The second layer has no positions."""

    def position(self, q, k):
        return (q, k) if self.layer else super().position(q, k)


@sound(turning=0)
class NoPositions(Attention):
    """Only the causal mask tells positions apart."""

    def position(self, q, k):
        return q, k

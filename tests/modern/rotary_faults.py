"""Rotary positions that are not relative, or not a rotation."""

import torch

from .base import HEAD, Attention
from .entry import fault
from .rotary import RotaryComplex, RotaryInterleaved, RotaryPartial


@fault("NVIDIA/Megatron-LM/pull/531", length=300)
class RotaryPositionsInBfloat16(Attention):
    """Positions are counted in bfloat16, which cannot tell 256 from 257."""

    def angles(self, x):
        return torch.arange(x.size(-2)).bfloat16()[:, None] * self.frequencies(x)


@fault("huggingface/transformers/pull/29285", length=300)
class RotaryAnglesInBfloat16(Attention):
    """The angles are rounded to bfloat16 before their sines are taken."""

    def angles(self, x):
        return super().angles(x).bfloat16()


@fault(length=600)
class RotaryAnglesInFloat16(Attention):
    """The angles are rounded to float16 before their sines are taken."""

    def angles(self, x):
        return super().angles(x).half().float()


@fault("InternLM/InternLM/issues/237", length=300, dtype=torch.bfloat16)
class RotaryAnglesCastWithModel(Attention):
    """The angles are a buffer, and were cast to bfloat16 with the model."""

    def prepare(self):
        self.register_buffer("stored", super().angles(torch.empty(4096, HEAD)), persistent=False)

    def angles(self, x):
        return self.stored[: x.size(-2)].float()


@fault("EleutherAI/gpt-neox/pull/1016", length=300, dtype=torch.bfloat16)
class RotaryPositionsCastWithModel(Attention):
    """Positions take the type of a buffer of frequencies, which was cast to bfloat16 with the model."""

    def prepare(self):
        self.register_buffer("inv_freq", self.frequencies(torch.empty(HEAD)).float(), persistent=False)

    def angles(self, x):
        return torch.outer(torch.arange(x.size(-2), dtype=self.inv_freq.dtype), self.inv_freq)


@fault("huggingface/transformers/issues/47328")
class RotaryTableInHalves(RotaryInterleaved):
    """Neighbours are paired, but the table is laid out in halves."""

    def spread(self, angles):
        return angles.repeat(1, 2)


@fault("raiyanyahya/how-to-train-your-gpt/issues/6")
class RotaryTableInterleaved(Attention):
    """Halves are paired, but the table is laid out for neighbours."""

    def spread(self, angles):
        return angles.repeat_interleave(2, -1)


@fault("Tongjilibo/bert4torch/issues/1")
class RotaryPartnersConcatenated(RotaryInterleaved):
    """The partners of neighbouring features are concatenated, where they should alternate."""

    def partner(self, x):
        return torch.cat([-x[..., 1::2], x[..., ::2]], -1)


@fault()
class RotaryPartialTableCut(RotaryPartial):
    """The table of a whole head is cut to the turning share, so partners get different angles."""

    def table(self, x):
        return [each[:, : x.size(-1)] for each in super().table(x.new_empty(x.size(-2), HEAD))]


@fault("mlfoundations/open_lm/issues/4")
class RotaryAlongHeads(Attention):
    """The angle grows with the head's number, and not with the position."""

    def turn(self, x):
        return super().turn(x.transpose(1, 2)).transpose(1, 2)


@fault()
class RotaryAlongBatch(Attention):
    """The angle grows with the row of the batch, and not with the position."""

    def turn(self, x):
        return super().turn(x.transpose(0, 2)).transpose(0, 2)


@fault()
class RotaryOnQueriesOnly(Attention):
    """The keys are not turned."""

    def position(self, q, k):
        return self.turn(q), k


@fault()
class RotaryOnKeysOnly(Attention):
    """The queries are not turned."""

    def position(self, q, k):
        return q, self.turn(k)


@fault()
class RotaryOnValuesToo(Attention):
    """The values are turned and never turned back, so the output depends on absolute positions."""

    def share(self, k, v):
        return super().share(k, self.turn(v))


@fault()
class RotaryKeysConjugated(Attention):
    """Keys turn against the queries, so scores depend on the sum of the positions."""

    def position(self, q, k):
        cos, sin = self.table(k)
        return self.turn(q), k * cos - self.partner(k) * sin


@fault()
class RotaryOnlyQueriesRescaled(Attention):
    """Positions are divided by four for the queries, and not for the keys."""

    def position(self, q, k):
        angles = self.spread(self.angles(q) / 4).to(q.dtype)
        return q * angles.cos() + self.partner(q) * angles.sin(), self.turn(k)


@fault()
class RotaryMinusMissing(Attention):
    """The halves are swapped with no change of sign."""

    def partner(self, x):
        return x.roll(HEAD // 2, -1)


@fault()
class RotaryCosineTwice(Attention):
    """The table of sines holds cosines."""

    def table(self, x):
        cos, _ = super().table(x)
        return cos, cos


@fault()
class RotaryReadsOverwrittenHalf(Attention):
    """The second half is computed from a first half that has been turned already."""

    def turn(self, x):
        (first, second), angles = x.chunk(2, -1), self.angles(x).to(x.dtype)
        first = first * angles.cos() - second * angles.sin()
        second = first * angles.sin() + second * angles.cos()
        return torch.cat([first, second], -1)


@fault()
class RotaryPolarArgumentsSwapped(RotaryComplex):
    """The angle is passed as the complex number's length."""

    def phases(self, angles):
        return torch.polar(angles, torch.ones_like(angles))


@fault()
class RotaryBeforeProjection(Attention):
    """The input is turned, and the projections then mix its pairs."""

    def project(self, x):
        return self.split(self.q(self.turn(x))), self.split(self.k(self.turn(x))), self.split(self.v(x))

    def position(self, q, k):
        return q, k


@fault()
class RotaryAcrossHeads(Attention):
    """The rotation comes before the split into heads, so a feature's partner lies in another head."""

    def turn(self, x):
        return self.split(super().turn(x.transpose(1, 2).flatten(2)))


@fault(length=100)
class RotaryPositionsClamped(Attention):
    """Every position beyond a table of 32 silently gets its last row."""

    def angles(self, x):
        return super().angles(x)[torch.arange(x.size(-2)).clamp(max=31)]

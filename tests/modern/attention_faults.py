"""Faults of groups, packings, norms, latent attention and gates."""

import torch

from .attention import Latent, OutputGate, PackedInBlocks, QkNorm
from .base import EPS, HEAD, Attention
from .entry import fault


@fault()
class ValuesTiled(Attention):
    """Neighbouring heads share a key, but take the values in turn."""

    def share(self, k, v):
        return self.repeat(k), v.repeat(1, self.heads // self.key_heads, 1, 1)


@fault()
class KeysTiled(Attention):
    """Neighbouring heads share a value, but take the keys in turn."""

    def share(self, k, v):
        return k[:, torch.arange(self.heads) % self.key_heads], self.repeat(v)


@fault()
class GroupScoresSummed(Attention):
    """The scores of a group's heads are added before the softmax."""

    def scores(self, q, k):
        return self.repeat(super().scores(q, k).unflatten(1, (self.key_heads, -1)).sum(2))


@fault()
class GroupsExpandedOnWrongAxis(Attention):
    """The new axis comes after the positions, so the reshape deals positions out to heads."""

    def repeat(self, x):
        return x[:, :, :, None].expand(-1, -1, -1, 3, -1).reshape(len(x), self.heads, -1, HEAD)


@fault()
class FirstGroupForAll(Attention):
    """Every head reads the first key and value, and the others are never used."""

    def repeat(self, x):
        return x[:, torch.arange(self.heads) // self.heads]


@fault()
class GroupsViewedWithoutTranspose(Attention):
    """Keys and values are viewed as heads with no transpose, which mixes positions."""

    def project(self, x):
        shape = len(x), self.key_heads, -1, HEAD
        return self.split(self.q(x)), self.k(x).view(shape), self.v(x).view(shape)


@fault()
class PackedSlicesOverlap(PackedInBlocks):
    """The values are cut from the keys' rows, and their own are never used."""

    def project(self, x):
        q, k, _ = super().project(x)
        return q, k, k


@fault()
class QkNormOverPositions(QkNorm):
    """The mean square of queries and keys is taken over the positions."""

    def position(self, q, k):
        q, k = (x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + EPS) for x in (q, k))
        return self.turn(q * self.q_norm.weight), self.turn(k * self.k_norm.weight)


@fault()
class QueryNormOnKeys(QkNorm):
    """The keys go through the queries' norm, and their own is never used."""

    def position(self, q, k):
        return self.turn(self.q_norm(q)), self.turn(self.q_norm(k))


@fault()
class QkNormThrownAway(QkNorm):
    """The normalised queries and keys are computed and not kept."""

    def position(self, q, k):
        self.q_norm(q), self.k_norm(k)
        return self.turn(q), self.turn(k)


@fault()
class LatentKeyNotTurned(Latent):
    """The shared key does not turn, though its part of the queries does."""

    def shared_key(self, key):
        return key


@fault("tensorgi/TPA/issues/4")
class LatentTurnedAlongHeads(Latent):
    """In latent attention, the rotation takes the head axis for the positions."""

    def turn(self, x):
        return super().turn(x.transpose(1, 2)).transpose(1, 2)


@fault()
class OutputGateOverPositions(OutputGate):
    """The gate is a softmax over the positions."""

    def merge(self, heads, x):
        return heads.transpose(1, 2).flatten(2) * self.gate(x).softmax(1)

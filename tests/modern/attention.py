"""Queries, keys and values: groups, packings, norms, latent attention and gates."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import reference
from .base import HEAD, WIDTH, Attention, Norm, linear
from .entry import sound
from .reference import rms


@sound()
class Grouped(Attention):
    """Six heads share two keys, and turn in halves: the base model."""


@sound()
class MultiQuery(Attention):
    """All heads share one key and one value, by broadcasting."""

    key_heads = 1

    def repeat(self, x):
        return x


@sound(group=lambda h, heads, groups: h % groups)
class GroupsTiled(Attention):
    """The heads take the keys and the values in turn."""

    def repeat(self, x):
        return x.repeat(1, self.heads // self.key_heads, 1, 1)


@sound()
class GroupsExpanded(Attention):
    """Keys and values are repeated by expanding a new axis."""

    def repeat(self, x):
        return x[:, :, None].expand(-1, -1, self.heads // self.key_heads, -1, -1).flatten(1, 2)


@sound()
class GroupsByEinsum(Attention):
    """Queries have an axis for the group, and no key is repeated."""

    def attend(self, q, k, v, attention_mask):
        scores = torch.einsum("bgmid,bgjd->bgmij", q.unflatten(1, (self.key_heads, -1)), k) / HEAD**0.5
        weights = self.hide(scores, self.seen(q.size(2), attention_mask).unsqueeze(-3)).softmax(-1)
        return torch.einsum("bgmij,bgjd->bgmid", weights, v).flatten(1, 2)


@sound()
class GroupsBySdpa(Attention):
    """torch's fused attention shares the keys, and makes the causal mask where there is no padding."""

    def attend(self, q, k, v, attention_mask):
        if attention_mask is None:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return F.scaled_dot_product_attention(q, k, v, self.seen(q.size(2), attention_mask), enable_gqa=True)


@sound()
class SdpaKernelChosen(GroupsBySdpa):
    """The fused attention runs under `sdpa_kernel`."""

    def attend(self, q, k, v, attention_mask):
        with sdpa_kernel(SDPBackend.MATH):
            return super().attend(q, k, v, attention_mask)


@sound(project=reference.rows_of("qkv.weight", lambda n: "qqqqqqkkvv"[n]))
class PackedInBlocks(Attention):
    """One matrix holds all queries, then all keys, then all values."""

    def add_projections(self):
        self.qkv = linear(WIDTH, (self.heads + 2 * self.key_heads) * HEAD)

    def project(self, x):
        return self.split(self.qkv(x)).split([self.heads, self.key_heads, self.key_heads], 1)


@sound(project=reference.rows_of("qkv.weight", lambda n: "qkv"[n % 3]))
class PackedByHead(PackedInBlocks):
    """One matrix holds a query, a key and a value for each head in turn."""

    key_heads = 6

    def project(self, x):
        return self.qkv(x).unflatten(-1, (self.heads, 3 * HEAD)).transpose(1, 2).chunk(3, -1)


@sound(project=reference.rows_of("qkv.weight", lambda n: "qqqkv"[n % 5]))
class PackedByGroup(PackedInBlocks):
    """One matrix holds each group's queries, key and value in turn."""

    def project(self, x):
        groups = self.split(self.qkv(x)).unflatten(1, (self.key_heads, -1))
        return groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]


@sound(project=reference.rows_of("qkv.weight", lambda n: "qqvvkk"[n % 6]))
class PackedInShards(PackedInBlocks):
    """One matrix holds four shards, each of queries, values and keys in that order."""

    heads = key_heads = 8

    def project(self, x):
        q, v, k = (self.split(each.flatten(2)) for each in self.qkv(x).unflatten(-1, (4, -1)).chunk(3, -1))
        return q, k, v


@sound(before=lambda w, name, x: x.clamp(-0.75, 0.75))
class Clipped(Attention):
    """Queries, keys and values are clamped."""

    def split(self, x):
        return super().split(torch.clip(x, min=-0.75, max=0.75))


def normed(w, name, x):
    return x if name == "v" else rms(x, w[f"{name}_norm.weight"])


@sound(before=normed)
class QkNorm(Attention):
    """Each head's queries and keys are normalised before they turn, with a gain that the heads share."""

    def prepare(self):
        self.q_norm, self.k_norm = Norm(HEAD), Norm(HEAD)

    def position(self, q, k):
        return super().position(self.q_norm(q), self.k_norm(k))


@sound()
class QkNormGainByHead(QkNorm):
    """Each head has its own gains for queries and keys."""

    def prepare(self):
        self.q_norm, self.k_norm = Norm(self.heads, 1, HEAD), Norm(self.key_heads, 1, HEAD)


@sound(before=lambda w, name, x: reference.heads(normed(w, name, torch.cat(list(x), 1))))
class QkNormOverAllHeads(Attention):
    """Queries and keys are normalised before they are split into heads."""

    def prepare(self):
        self.q_norm, self.k_norm = Norm(self.heads * HEAD), Norm(self.key_heads * HEAD)

    def project(self, x):
        return self.split(self.q_norm(self.q(x))), self.split(self.k_norm(self.k(x))), self.split(self.v(x))


@sound(before=lambda w, name, x: x, after=normed)
class QkNormAfterRotary(QkNorm):
    """Queries and keys are normalised, with gains, after they turn."""

    def position(self, q, k):
        return self.q_norm(self.turn(q)), self.k_norm(self.turn(k))


@sound(before=lambda w, name, x: rms(x) if name == "v" else x)
class ValueNorm(Attention):
    """Each head's values are normalised, with no gain."""

    def share(self, k, v):
        return super().share(k, F.rms_norm(v, (HEAD,), eps=1e-6))


def latent(w, x):
    q = rms(x @ w["q_down.weight"].T, w["q_norm.weight"]) @ w["q_up.weight"].T
    down = x @ w["kv_down.weight"].T
    both = (rms(down[:, :20], w["kv_norm.weight"]) @ w["kv_up.weight"].T).split(26, 1)
    k = torch.stack([torch.cat([head[:, :10], down[:, 20:]], 1) for head in both])
    return torch.stack(q.split(14, 1)), k, torch.stack([head[:, 10:] for head in both])


@sound(project=latent, turning=4, pair=lambda m, width: (10 + m, 12 + m), omega=lambda m, **_: 100**-m)
class Latent(Attention):
    """Queries, keys and values come through low ranks, and one turning key is appended to every head's."""

    still, turning, rank, query_rank = 10, 4, 20, 28

    def add_projections(self):
        self.q_down, self.q_norm = linear(WIDTH, self.query_rank), Norm(self.query_rank)
        self.q_up = linear(self.query_rank, self.heads * (self.still + self.turning))
        self.kv_down, self.kv_norm = linear(WIDTH, self.rank + self.turning), Norm(self.rank)
        self.kv_up = linear(self.rank, self.heads * (self.still + HEAD))

    def split(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def shared_key(self, key):
        return self.turn(key)

    def project(self, x):
        q, turning = self.split(self.q_up(self.q_norm(self.q_down(x)))).split([self.still, self.turning], -1)
        compressed, key = self.kv_down(x).split([self.rank, self.turning], -1)
        k, v = self.split(self.kv_up(self.kv_norm(compressed))).split([self.still, HEAD], -1)
        key = self.shared_key(key[:, None]).expand_as(turning)
        return torch.cat([q, self.turn(turning)], -1), torch.cat([k, key], -1), v

    def position(self, q, k):
        return q, k


@sound(gate=lambda w, x: 1 / (1 + torch.exp(-x @ w["gate.weight"].T)))
class OutputGate(Attention):
    """A sigmoid of the input gates each feature of the heads."""

    def prepare(self):
        self.gate = linear(WIDTH, self.heads * HEAD)

    def merge(self, heads, x):
        return super().merge(heads, x) * self.gate(x).sigmoid()


@sound(gate=lambda w, x: (x @ w["gate.weight"].T).exp().log1p().repeat_interleave(16, 1))
class OutputGateByHead(Attention):
    """A softplus of the input gates each head as a whole."""

    def prepare(self):
        self.gate = linear(WIDTH, self.heads)

    def merge(self, heads, x):
        return (heads.transpose(1, 2) * F.softplus(self.gate(x))[..., None]).flatten(2)

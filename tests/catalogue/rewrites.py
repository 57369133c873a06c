"""Correct code that looks different. No clause on subjects may fail on any of it."""

import torch
import torch.nn.functional as F
from torch import nn

from catalogue.base import Attention, Layer, Norm, Positions
from catalogue.entry import rewrite
from transformer_spec.core.weights import Slot
from transformer_spec.spec.subjects import own_slots

PARTS = ("weight", "bias")


def take_projections(attention):
    """Remove the three input projections, and return their weights and their biases, each [3, width, ...]."""
    linears = [getattr(attention, f"{x}_in_proj") for x in "qkv"]
    del attention.q_in_proj, attention.k_in_proj, attention.v_in_proj
    return [torch.stack([getattr(linear, part).detach() for linear in linears]) for part in PARTS]


def linear_of(weight, bias):
    linear = nn.Linear(*weight.shape[::-1], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
    return linear


def roles_by(slot):
    """A weight map from `slot(attention, 0 to 2 for q to v, "weight" or "bias")`."""

    def roles(attention):
        inputs = {f"{x}.{part}": slot(attention, n, part) for n, x in enumerate("qkv") for part in PARTS}
        return inputs | own_slots(attention.out_proj, "out")

    return roles


def block(attention, n, part):
    return Slot.rows(getattr(attention.qkv, part), n * attention.word_emb_dim, (n + 1) * attention.word_emb_dim)


@rewrite(roles=roles_by(block))
class FusedProjections(Attention):
    """One Linear holds Q, K and V in three blocks, and self-attention calls it once."""

    def setup(self):
        self.qkv = linear_of(*(tensor.flatten(0, 1) for tensor in take_projections(self)))

    def project(self, query, key, value):
        if query is key is value:
            return self.qkv(query).chunk(3, -1)
        return list(map(F.linear, (query, key, value), self.qkv.weight.chunk(3), self.qkv.bias.chunk(3)))


def rows_per_head(attention, n, part):
    rows = torch.arange(3 * attention.word_emb_dim).view(attention.num_heads, 3, -1)[:, n].flatten()
    return Slot((getattr(attention.qkv, part),)).select(rows)


@rewrite(roles=roles_by(rows_per_head))
class FusedPerHead(Attention):
    """One Linear holds Q, K and V of the first head, then those of the second."""

    def setup(self):
        by_head = (tensor.unflatten(1, (self.num_heads, -1)).transpose(0, 1) for tensor in take_projections(self))
        self.qkv = linear_of(*(tensor.flatten(0, 2) for tensor in by_head))

    def project(self, *inputs):
        fused = (self.qkv(x).unflatten(-1, (self.num_heads, 3, -1)) for x in inputs)
        return [x[..., n, :].flatten(2) for n, x in enumerate(fused)]


@rewrite(roles=roles_by(lambda attention, n, part: Slot.stack([Slot((getattr(h[n], part),)) for h in attention.heads])))
class OneModulePerHead(Attention):
    """Each head has three narrow Linears of its own."""

    def setup(self):
        weights, biases = (tensor.chunk(self.num_heads, 1) for tensor in take_projections(self))
        heads = zip(weights, biases, strict=True)
        self.heads = nn.ModuleList(nn.ModuleList(map(linear_of, *head)) for head in heads)

    def project(self, *inputs):
        return [torch.cat([head[n](x) for head in self.heads], -1) for n, x in enumerate(inputs)]


def transposed(attention, n, part):
    slot = Slot((getattr(attention, f"{part}_{'qkv'[n]}"),))
    return Slot(slot.parameters, slot.positions().T.long()) if part == "weight" else slot


@rewrite(roles=roles_by(transposed))
class BareTransposedParameters(Attention):
    """The input projections are x @ W + b on bare parameters, stored [in, out]."""

    def setup(self):
        for x, weight, bias in zip("qkv", *take_projections(self), strict=True):
            self.register_parameter(f"weight_{x}", nn.Parameter(weight.T.contiguous()))
            self.register_parameter(f"bias_{x}", nn.Parameter(bias.clone()))

    def project(self, q, k, v):
        return q @ self.weight_q + self.bias_q, k @ self.weight_k + self.bias_k, v @ self.weight_v + self.bias_v


@rewrite()
class Einsum(Attention):
    """Projections, scores and weighted sums are einsums."""

    def project(self, *inputs):
        pairs = zip(inputs, (self.q_in_proj, self.k_in_proj, self.v_in_proj), strict=True)
        return [torch.einsum("lbi,oi->lbo", x, linear.weight) + linear.bias for x, linear in pairs]

    def score(self, q, k):
        return torch.einsum("bhqd,bhkd->bhqk", q, k)

    def gather(self, weights, v):
        return torch.einsum("bhqk,bhkd->bhqd", weights, v)


@rewrite()
class ScaledDotProductAttention(Attention):
    """torch's `scaled_dot_product_attention` computes the heads."""

    def attend(self, q, k, v, mask):
        heads = F.scaled_dot_product_attention(q, k, v, mask, self.dropout_prob if self.training else 0.0)
        return heads, lambda: self.weigh(self.score(q, k) * self.scale(), mask)

    def report(self, weights):
        return weights()


@rewrite()
class ScaleBeforeTheProduct(Attention):
    """Queries and keys each take the fourth root of the head width, and the scores no scale."""

    def score(self, q, k):
        return (q * self.head_dim**-0.25) @ (k * self.head_dim**-0.25).mT

    def scale(self):
        return 1


@rewrite()
class HeadsOnTheBatchAxis(Attention):
    """Batch and heads share one axis, for `bmm`."""

    def score(self, q, k):
        return torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2])

    def gather(self, weights, v):
        return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1)).unflatten(0, v.shape[:2])


@rewrite()
class OneQueryAtATime(Attention):
    """A loop over the queries never holds all the scores at once."""

    def attend(self, q, k, v, mask):
        attend = super().attend
        rows = [attend(one, k, v, row) for one, row in zip(q.split(1, 2), mask.split(1, 2), strict=True)]
        return [torch.cat(parts, 2) for parts in zip(*rows, strict=True)]


@rewrite()
class SoftmaxWrittenOut(Attention):
    """The softmax is exp(x - max) over its sum."""

    def normalise(self, scores):
        powers = (scores - scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
        total = powers.sum(-1, keepdim=True)
        return powers / total.masked_fill(total == 0, 1)


@rewrite()
class DropoutByHand(Attention):
    """Dropout compares `rand` with the rate."""

    def drop(self, weights):
        if not self.training:
            return weights
        return weights * (torch.rand_like(weights) >= self.dropout_prob) / (1 - self.dropout_prob)


@rewrite()
class FunctionalNorm(Norm):
    """The norm is `F.layer_norm`."""

    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


@rewrite()
class FeedForwardAsConvolutions(Layer):
    """The feed-forward network is two convolutions of width 1."""

    def widen(self, x):
        return F.conv1d(x.permute(1, 2, 0), self.linear1.weight[..., None], self.linear1.bias)

    def narrow(self, x):
        return F.conv1d(x, self.linear2.weight[..., None], self.linear2.bias).permute(2, 0, 1)


@rewrite()
class TableByExpAndLog(Positions):
    """The table is computed in float32, with exp(-log(base) * exponent) for the frequencies."""

    def angle(self, position, exponent):
        return position.float() * (-torch.tensor(float(self.base)).log() * exponent.float()).exp()

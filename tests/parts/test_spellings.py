"""One function in many spellings, and faults that add up."""

import pytest
import torch
import torch.nn.functional as F
from plain import Attention, D, E, H, Layer
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tools.pairs import faults_in
from transformer_spec import check


class Checkpointed(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)


class OptionalContext(Attention):
    """Later optional tensors are extras, not a separate key and value."""

    def forward(self, x, context=None, value_residual=None):
        context = x if context is None else context
        v = self.heads(self.v(context))
        v = v if value_residual is None else 0.5 * (v + self.heads(value_residual))
        return self.mix(self.heads(self.q(x)), self.heads(self.k(context)), v)


class FourFaults(Attention):
    """Heads split by a bare view, scores over sqrt(width), softmax over queries, heads merged by a bare view."""

    def forward(self, x):
        q, k, v = (project(x).view(len(x), H, -1, E) for project in (self.q, self.k, self.v))
        return self.o(((q @ k.mT / D**0.5).softmax(-2) @ v).reshape(x.shape))


class WeightsPerHead(nn.Module):
    def __init__(self, width=E):
        super().__init__()
        self.scale, self.o = width**-0.5, nn.Linear(D, D)
        self.q, self.k, self.v = (nn.Parameter(torch.randn(H, D, E) / 6) for _ in range(3))

    def forward(self, x):
        rows = x.flatten(0, 1).expand(H, -1, -1)
        q, k, v = (torch.bmm(rows, w).view(H, len(x), -1, E) for w in (self.q, self.k, self.v))
        return self.o(((q @ k.mT * self.scale).softmax(-1) @ v).permute(1, 2, 0, 3).flatten(2))


class Unscaled(Attention):
    def scores(self, q, k):
        return q @ k.mT


def pruned():
    layer = nn.TransformerEncoderLayer(D, H, 56)
    prune.l1_unstructured(layer.linear1, "weight", 0.3)
    return layer


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(D, 2, bias=False), nn.Linear(2, D, bias=False)

    def forward(self, x):
        return self.base(x) + 4 * self.up(self.down(F.dropout(x, 0.1, self.training)))


class SummedScores(Attention):
    def scores(self, q, k):
        return (q[..., :3] @ k[..., :3].mT + torch.einsum("bhqe,bhke->bhqk", q[..., 3:], k[..., 3:])) / E**0.5


class InBaseTwo(Attention):
    def mix(self, q, k, v):
        scores = self.scores(q, k) * 1.4426950408889634
        powers = (scores - scores.amax(-1, keepdim=True)).exp2()
        return self.o((powers / powers.sum(-1, keepdim=True) @ v).transpose(1, 2).flatten(2))


class OnOneKernel(Attention):
    def mix(self, q, k, v):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class ThroughAView(Attention):
    def scores(self, q, k):
        scaled = torch.zeros_like(q)
        scaled[..., :4].copy_(q[..., :4])
        scaled[..., 4:].copy_(q[..., 4:])
        return super().scores(scaled, k)


class NormalisedAfterTheSum(Attention):
    def mix(self, q, k, v):
        powers = self.scores(q, k).exp()
        return self.o((powers @ v / powers.sum(-1, keepdim=True)).transpose(1, 2).flatten(2))


class LearnedScale(Attention):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))

    def scores(self, q, k):
        return q @ k.mT * self.temperature


def changed(change):
    attention = Attention()
    attention.q = change(attention.q)
    return attention


SOUND = [Checkpointed, OptionalContext, WeightsPerHead, SummedScores, InBaseTwo, OnOneKernel, ThroughAView, pruned]
SOUND += [lambda: changed(Adapted), lambda: changed(nn.utils.parametrizations.weight_norm)]


@pytest.mark.parametrize("make", SOUND)
def test_it_equals_torch_however_it_is_spelt(make):
    report = check(make())
    assert report.verdict == "conforms", report
    assert next(each.status for each in report.clauses if each.id == "torch.same-outputs") == "passed"


@pytest.mark.parametrize("make", [NormalisedAfterTheSum, LearnedScale])
def test_what_has_no_formula_here_is_neither_passed_nor_blamed(make):
    assert check(make()).verdict == "unchecked"


def test_an_argument_that_is_not_understood_is_listed():
    assert "not exercised: value_residual" in check(OptionalContext()).reading


def test_four_faults_in_one_attention_are_four_findings():
    assert faults_in(check(FourFaults())) == {
        "attention.head-split",
        "attention.scale",
        "softmax.axis",
        "attention.head-merge",
    }


@pytest.mark.parametrize("make, code", [(Unscaled, "return q @ k.mT"), (lambda: WeightsPerHead(D), "self.scale")])
def test_a_wrong_scale_is_shown_where_the_scores_are_made(make, code):
    (finding,) = check(make()).to_dict()["findings"]
    assert finding["id"] == "attention.scale" and code in finding["places"][0]["code"]

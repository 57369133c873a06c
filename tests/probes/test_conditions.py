"""Faults that one short call in eval mode does not show, and what a pass says of its own reach."""

import pytest
import torch
import torch.nn.functional as F
from plain import Attention, D, E, H, Layer, Model, Words
from torch import nn

from tools.pairs import faults_in
from transformer_spec import check


class SeesFarFuture(Attention):
    """The triangle was built for 32 positions, and what lies beyond it is open."""

    def blocked(self, gap):
        return (gap < 0) & (torch.arange(gap.size(1)) < 32)


class LeaksInTraining(Attention):
    def blocked(self, gap):
        return (gap < 0) & (not self.training)


class Squeezes(Model):
    def forward(self, ids):
        return super().forward(ids).squeeze()


class LooksAtLastColumn(Attention):
    """Masks a row only if its last position is padding, so left padding gets through."""

    def forward(self, x, key_padding_mask=None):
        q, k, v = (self.heads(project(x)) for project in (self.q, self.k, self.v))
        scores = self.scores(q, k)
        if key_padding_mask is not None:
            scores = scores.masked_fill((key_padding_mask & key_padding_mask[:, -1:])[:, None, None], -torch.inf)
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class ScaledOtherwise(Attention):
    def __init__(self, when):
        super().__init__()
        self.when = when

    def scores(self, q, k):
        return super().scores(q, k) * (E**0.5 if self.when(self, q) else 1)


class PoolsInTraining(Model):
    def forward(self, ids):
        x = self.body(ids)
        return self.head(x + x.mean(1, keepdim=True) * self.training)


class WrapsAround(Words):
    def forward(self, ids):
        return self.words(ids) + self.places(torch.arange(ids.size(1)) % 100)


class KeepsItsMask(Attention):
    kept = None

    def forward(self, x, padding_mask=None):
        if padding_mask is not None and self.kept is None:
            self.kept = padding_mask
        q, k, v = (self.heads(project(x)) for project in (self.q, self.k, self.v))
        seen = None if padding_mask is None else ~self.kept[:, None, None]
        return self.o(F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2))


class DropsByHand(Layer):
    def __init__(self, rescale):
        super().__init__()
        self.rescale = rescale

    def forward(self, x):
        x = x + self.attention(self.a(x))
        y = self.ff(self.b(x))
        return x + (y * (torch.rand_like(y) > 0.25) * self.rescale if self.training else y)


def wrapping_around():
    model = Model()
    model.words = WrapsAround()
    return model


CONDITIONAL = "call.depends-on-conditions"
FAULTS = {
    "future past 32 positions": (lambda: Model(lambda: Layer(SeesFarFuture())), "mask.causal-shape"),
    "future in training": (lambda: Model(lambda: Layer(LeaksInTraining())), "mask.causal-missing"),
    "head pools in training": (PoolsInTraining, "call.sees-the-future"),
    "squeeze": (Squeezes, "call.batch-of-one"),
    "left padding": (LooksAtLastColumn, "mask.padding-at-the-end-only"),
    "mask kept": (KeepsItsMask, "call.state-kept"),
    "training": (lambda: ScaledOtherwise(lambda self, q: self.training), "attention.scale"),
    "no_grad": (lambda: ScaledOtherwise(lambda self, q: not torch.is_grad_enabled()), "attention.scale"),
    "one row": (lambda: ScaledOtherwise(lambda self, q: len(q) == 1), "attention.scale"),
    "long": (lambda: ScaledOtherwise(lambda self, q: q.size(2) > 500), "attention.scale"),
    "length is heads": (lambda: ScaledOtherwise(lambda self, q: q.size(2) == H), "attention.scale"),
    "length is batch": (lambda: ScaledOtherwise(lambda self, q: q.size(2) == len(q)), CONDITIONAL),
    "positions wrap around": (wrapping_around, CONDITIONAL),
    "dropout not rescaled": (lambda: DropsByHand(1), "dropout.rescaling"),
    "eps of 1e5": (lambda: Layer(eps=1e5), "norm.eps-too-large"),
    "float32 table in bfloat16": (lambda: Float32Table().bfloat16(), "precision.raises"),
}


class Float32Table(Layer):
    def __init__(self):
        super().__init__()
        self.ones = torch.ones(D)

    def forward(self, x):
        return super().forward(x * self.ones)


@pytest.mark.parametrize("name", FAULTS)
def test_a_conditional_fault_gets_its_cause(name):
    make, cause = FAULTS[name]
    assert faults_in(report := check(make())) == {cause, *["call.rows-mix"] * (name == "one row")}, report


def test_the_condition_is_named():
    (finding,) = check(ScaledOtherwise(lambda self, q: self.training)).findings
    assert finding.summary == "In training mode: scores are not scaled."


def test_a_module_that_draws_its_own_numbers_is_not_said_to_be_compared_in_training():
    report = check(DropsByHand(4 / 3))
    assert report.verdict == "conforms"
    assert any(phrase.startswith("not exercised: the formula in training mode") for phrase in report.reading)


def test_a_pass_states_its_longest_input_and_what_lies_beyond():
    assert "longest input 256" in check(Model()).reading
    (attention := Attention()).sliding_window = 4096
    assert {"longest input 521", "not exercised: sliding_window = 4,096"} <= {*check(attention).reading}


def test_relu6_is_not_relu():
    report = check(Layer(activation=nn.ReLU6()))
    assert report.verdict == "variant" and "ReLU clamped at 6" in report.reading


class NudgesItself(Model):
    """As a router's bias is nudged in each step of training."""

    def __init__(self):
        super().__init__()
        self.register_buffer("nudge", torch.zeros(1))

    def forward(self, ids):
        logits = super().forward(ids) + self.nudge
        self.nudge += 0.01 * self.training
        return logits


class CausalBesideItsMask(Attention):
    def forward(self, x, attention_mask=None):
        q, k, v = (self.heads(project(x)) for project in (self.q, self.k, self.v))
        mask = None if attention_mask is None else attention_mask[:, None, None].bool()
        return self.o(F.scaled_dot_product_attention(q, k, v, mask, is_causal=True).transpose(1, 2).flatten(2))


class MayBeConditioned(Layer):
    def __init__(self):
        super().__init__()
        self.shift = nn.Linear(3, D)

    def forward(self, x, condition=None):
        return super().forward(x if condition is None else x + self.shift(condition.view(-1, 1, 3)))


@pytest.mark.parametrize("make", [NudgesItself, CausalBesideItsMask, MayBeConditioned])
def test_a_sound_oddity_is_accepted(make):
    check(make()).assert_conforms()

"""What learners write first gets a verdict of its own."""

import math

import pytest
import torch
from plain import D, Layer
from torch import nn

from tools.pairs import faults_in
from transformer_spec import check


def attention(q, k, v, mask=None, scaled=True):
    scores = q @ k.mT / (math.sqrt(q.size(-1)) if scaled else 1)
    return (scores if mask is None else scores.masked_fill(mask == 0, -1e9)).softmax(-1) @ v


class Norm(nn.Module):
    def __init__(self, unbiased=False):
        super().__init__()
        self.unbiased, self.gain, self.shift = unbiased, nn.Parameter(torch.ones(D)), nn.Parameter(torch.zeros(D))

    def forward(self, x):
        variance = x.var(-1, keepdim=True, unbiased=self.unbiased)
        return (x - x.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt() * self.gain + self.shift


def in_heads(q, k, v):
    return torch.einsum("bhqe,bhke->bhqk", q, k).div(q.size(3) ** 0.5).softmax(-1) @ v


def angles(length, width):
    return torch.arange(length)[:, None] * 10_000 ** -(torch.arange(0, width, 2) / width)


def turn(x, cos, sin, sign=-1):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([sign * second, first], -1) * sin


def turn_both(q, k, freqs_cis):
    pairs = (torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (q, k))
    return [torch.view_as_real(x * freqs_cis[:, None]).flatten(3) for x in pairs]


def past(size, diagonal=0):
    return torch.ones(size, size, dtype=torch.bool).tril(diagonal)


@pytest.mark.parametrize(
    "part, kind",
    [
        (lambda q, k, v, mask=None: attention(q, k, v, mask), "attention"),
        (in_heads, "attention"),
        (Norm(), "norm"),
        (nn.RMSNorm(D), "norm"),
        (Layer().ff, "feedforward"),
        (turn, "rotary"),
        (turn_both, "rotary"),
        (lambda dim, length: (angles(length, dim).cos(), angles(length, dim).sin()), "rotary"),
        (lambda dim, end: torch.polar(torch.ones(end, dim // 2), angles(end, dim)), "rotary"),
        (past, "mask"),
        (nn.Transformer.generate_square_subsequent_mask, "mask"),
        (lambda ids, pad_id: ids == pad_id, "mask"),
        (lambda ids: (ids != 0)[:, None, None] & past(ids.size(1)), "mask"),
    ],
)
def test_a_sound_part_is_accepted(part, kind):
    report = check(part)
    assert report and report.kind == kind, report


@pytest.mark.parametrize(
    "part, cause",
    [
        (lambda q, k, v, mask=None: attention(q, k, v, mask, scaled=False), "attention.scale"),
        (Norm(unbiased=True), "norm.sample-variance"),
        (nn.Sequential(nn.Linear(D, 9), nn.Linear(9, D)), "feedforward.no-activation"),
        (lambda x, cos, sin: turn(x, cos, sin, sign=1), "rotary.not-a-rotation"),
        (lambda size: past(size, 1), "mask.causal-shape"),
        (lambda size: ~past(size) * -10.0, "mask.weak-fill"),
        (lambda ids: (ids != 0)[:, None] | past(ids.size(1)), "mask.joined-wrongly"),
    ],
)
def test_a_faulty_part_gets_its_cause(part, cause):
    assert faults_in(report := check(part)) == {cause}, report


def test_a_rotary_function_may_take_its_angles_first():
    def apply(pos, t):
        return turn(t, pos.cos(), pos.sin())

    assert check(apply).verdict == "variant"

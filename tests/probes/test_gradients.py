"""Modules that bring a backward pass of their own."""

import pytest
import torch
import torch.nn.functional as F
from plain import Attention, Layer, Model
from torch import nn

from transformer_spec import check, record, verify


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return upstream * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


class SiluInFloat32(Silu):
    @staticmethod
    def backward(ctx, upstream):
        x = ctx.saved_tensors[0].float()
        return (upstream.float() * x.sigmoid() * (1 + x * (1 - x.sigmoid()))).to(upstream.dtype)


class SiluWithHalfItsSlope(Silu):
    @staticmethod
    def backward(ctx, lost_term):
        return lost_term * ctx.saved_tensors[0].sigmoid()


class SiluForTrainingOnly(Silu):
    @staticmethod
    def backward(ctx, upstream):
        raise AssertionError("call train() first")


class Recompute(torch.autograd.Function):
    """As in reversible layers: the weights get their gradients from an inner backward pass."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, upstream):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(upstream)
        return None, x.grad


class RecomputeAndForgetWeights(Recompute):
    @staticmethod
    def backward(ctx, for_x_only):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(x), x, for_x_only)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Recomputed(Layer):
    def __init__(self, function=Recompute, **options):
        super().__init__(**options)
        self.function = function

    def forward(self, x):
        x = x + self.function.apply(lambda x: self.attention(self.a(x)), x)
        return x + self.ff(self.b(x))


class Unscaled(Attention):
    def scores(self, q, k):
        return q @ k.mT


def cut_after(x):
    y = Silu.apply(x)
    return y.detach()


SOUND = {
    "an activation": lambda: Layer(activation=Apply(Silu.apply)),
    "in float32": lambda: Layer(activation=Apply(SiluInFloat32.apply)),
    "recomputed": Recomputed,
    "a recomputed model": lambda: Model(lambda: Recomputed(attention=Attention(causal=True))),
}
WRONG = {
    "a lost term": (
        lambda: Layer(activation=Apply(SiluWithHalfItsSlope.apply)),
        "gradient.wrong-backward",
        "lost_term",
    ),
    "beside a right one": (
        lambda: Recomputed(activation=Apply(SiluWithHalfItsSlope.apply)),
        "gradient.wrong-backward",
        "lost_term",
    ),
    "forgotten weights": (lambda: Recomputed(RecomputeAndForgetWeights), "gradient.wrong-backward", "for_x_only"),
    "a cut behind a right one": (lambda: Layer(activation=Apply(cut_after)), "gradient.detached", "y.detach()"),
    "another fault": (lambda: Recomputed(attention=Unscaled()), "attention.scale", "q @ k.mT"),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_right_backward_conforms_and_leaves_no_gradient(name):
    module = SOUND[name]()
    assert check(module).verdict == "conforms"
    assert all(parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_beside_a_handwritten_backward_gets_its_cause_and_line(name):
    make, cause, line = WRONG[name]
    report = check(make())
    assert [finding.id for finding in report.findings] == [cause]
    assert line in str(report)
    assert "upstream" not in str(report)


def test_a_backward_that_refuses_is_unchecked_and_fails_no_clause():
    report = check(Layer(activation=Apply(SiluForTrainingOnly.apply)))
    assert report.verdict == "unchecked"
    assert "call train() first" in " ".join(str(report).split())
    assert "failed" not in [clause.status for clause in report.clauses]


def test_recomputing_is_no_change_and_a_wrong_backward_is_one(tmp_path):
    record(Layer(activation=Apply(F.silu)), tmp_path / "layer")
    assert verify(Recomputed(activation=Apply(SiluInFloat32.apply)), tmp_path / "layer")
    with pytest.raises(AssertionError, match=r"gradient\.wrong-backward"):
        verify(Recomputed(activation=Apply(SiluWithHalfItsSlope.apply)), tmp_path / "layer")

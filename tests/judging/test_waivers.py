"""A waiver excuses one cause, and a first fault hides no second."""

import pytest
import torch.nn.functional as F
from plain import Attention, Layer, Model

from tools.pairs import faults_in
from transformer_spec import check


class Unscaled(Attention):
    def scores(self, q, k):
        return q @ k.mT


class HeadLeaks(Model):
    def forward(self, ids):
        y = super().forward(ids)
        return y + y.roll(-1, 1)


class HeadPools(Model):
    def forward(self, ids):
        x = self.body(ids)
        return self.head(x + x.mean(1, keepdim=True))


class DropsInEval(Attention):
    def forward(self, x):
        return F.dropout(super().forward(x))


def status(report, clause):
    return next(outcome.status for outcome in report.clauses if outcome.id == clause)


def test_a_waived_fault_enters_the_formula():
    assert status(check(Layer(Unscaled())), "layer.formula") == "failed"
    report = check(Layer(Unscaled()), allow=["attention.scale"])
    assert (report.verdict, status(report, "layer.formula")) == ("variant", "passed")
    assert status(report, "torch.same-outputs") == "not run"


def test_a_clause_that_a_waiver_rules_out_is_not_shown_as_passed():
    report = check(DropsInEval(), allow=["dropout.in-eval"])
    assert (report.verdict, status(report, "call.eval-is-deterministic")) == ("variant", "not run")


@pytest.mark.parametrize("allow, faults", [([], {"attention.scale"}), (["attention.scale"], set())])
def test_a_leak_shows_beside_another_fault(allow, faults):
    report = check(HeadLeaks(lambda: Layer(Unscaled(causal=True))), allow=allow)
    assert faults_in(report) == {"call.sees-the-future", *faults}


def test_a_leak_in_the_head_is_shown_at_its_line():
    finding = check(HeadPools()).to_dict()["findings"][0]
    assert finding["id"] == "call.sees-the-future" and "x.mean(1" in finding["places"][0]["code"]

"""A SiLU that divides by its sigmoid is named, in a gated feed-forward and in a plain one."""

import linecache

import pytest
import torch
from modern import FAULTS
from modern.feedforward import ReluSquared, SiluDivides

from tools.pairs import faults_in
from transformer_spec import check
from transformer_spec.reading.parts.feedforward.activation import SAMPLES, explain_activation

CAUSE = "feedforward.silu-divides"
ENTRY = next(entry for entry in FAULTS if entry.part is SiluDivides)


class Plain(ReluSquared):
    def activate(self, up):
        sigmoid = torch.sigmoid(up)
        return up / sigmoid


@pytest.mark.parametrize("part, line", [(SiluDivides, "gate / torch.sigmoid(gate)"), (Plain, "up / sigmoid")])
def test_the_division_is_named_at_its_line(part, line):
    report = check(ENTRY.module(part))
    assert (report.verdict, faults_in(report)) == ("deviates", {CAUSE}), report
    place = next(finding for finding in report.findings if finding.id == CAUSE).places[0]
    assert line in linecache.getline(place.file, place.line)


def test_a_waiver_puts_the_division_into_the_formula():
    report = check(ENTRY.module(), allow=[CAUSE])
    assert report.verdict == "variant", report


def test_another_spelling_has_the_same_cause():
    _, found = explain_activation(SAMPLES * (1 + torch.exp(-SAMPLES)), [])
    assert [each.cause.id for each in found.faults] == [CAUSE]


@pytest.mark.parametrize("far", [torch.inf, torch.nan])
def test_a_function_that_overflows_otherwise_is_not_taken_for_it(far):
    values = SAMPLES / torch.sigmoid(SAMPLES)
    assert explain_activation(values.where(values.isfinite(), far), []) is None

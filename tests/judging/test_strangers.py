"""check() on modules that share no code and no convention with `impl`."""

import numpy as np
import pytest
import torch
from strangers import (
    WIDTH,
    Attention,
    Block,
    Classifier,
    Configured,
    Features,
    LanguageModel,
    Lazy,
    Translator,
    Unbatched,
    Wrapped,
    sinusoid,
)
from torch import nn

from tools.pairs import faults_in
from transformer_spec import check, runner


def ids(report):
    return {finding.id for finding in report.findings}


def status(report, clause):
    return next(outcome.status for outcome in report.clauses if outcome.id == clause)


@pytest.mark.parametrize(
    "make, kind, phrase",
    [
        (Attention, "attention", "value = v, key = k, query = q"),
        (Block, "encoder_layer", "eps 0.0003"),
        (lambda: Block("leaky"), "encoder_layer", "leaky ReLU"),
        (lambda: Block(cross=True), "decoder_layer", "pre-norm"),
        (Translator, "model", "pad id 5, masked by the model"),
        (LanguageModel, "model", "learned positions"),
        (lambda: LanguageModel("causal in training"), "model", "2 heads"),
        (Classifier, "model", "pad id 0 assumed"),
        (Lazy, "attention", "lengths: lengths"),
        (Features, "encoder_layer", "sinusoidal positions"),
        (lambda: sinusoid, "positional", "returns the table"),
        (lambda: lambda width, length: np.asarray(sinusoid(length, width)), "positional", "sinusoidal positions"),
    ],
)
def test_correct_code_conforms_and_the_report_says_how_it_was_read(make, kind, phrase):
    report = check(make())
    assert (report.verdict, report.kind) == ("conforms", kind), report
    assert phrase in report.reading


@pytest.mark.parametrize(
    "make, slip, cause",
    [
        (Attention, "gain", "attention.gain"),
        (Attention, "heads swapped", "attention.head-count"),
        (Attention, "fill -100", "mask.weak-fill"),
        (Block, "raw values", "wiring.attention-inputs"),
        (Block, "stale input", "wiring.stale-input"),
        (Block, "result dropped", "wiring.result-unused"),
        (Block, "residual multiplied", "unexplained"),
        (Block, "gelu twice", "feedforward.activation-repeated"),
        (Block, "rescaled", "feedforward.rescaled"),
        (Block, "written in place", "gradient.backward-fails"),
        (lambda slip: Block(slip, cross=True), "wrong mask", "mask.wrong-attention"),
        (Translator, "not causal", "mask.causal-missing"),
        (Translator, "joined by or", "mask.joined-wrongly"),
        (Translator, "mask added", "mask.weak-fill"),
        (Translator, "wrong pad id", "mask.pad-id"),
        (Translator, "inverted", "mask.inverted"),
        (Translator, "encoder unmasked", "mask.padding-unmasked"),
        (Translator, "wrong mask", "mask.causal-misplaced"),
        (Translator, "softmax over time", "head.softmax-axis"),
        (Translator, "every second row", "positions.numbering"),
        (Translator, "scaled by the width", "positions.input-scale"),
        (LanguageModel, "not causal", "mask.causal-missing"),
        (LanguageModel, "places by id", "positions.numbering"),
        (LanguageModel, "squeezed", "call.batch-of-one"),
        (Classifier, "sequence first", "attention.axis"),
        (Classifier, "pools the padding", "model.padding-counts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_slip_gets_its_cause(make, slip, cause):
    assert faults_in(report := check(make(slip))) == {cause}, report


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: Block("rms"), "norm.rms"),
        (lambda: Block("one gain"), "norm.scalar-gain"),
        (lambda: Block("parallel"), "wiring.parallel"),
        (Unbatched, "attention.other-shape"),
        (lambda: Block("odd scale"), "attention.other-scale"),
        (lambda: Block("rotary"), "positions.rotary"),
        (lambda: Block("alibi"), "scores.alibi"),
        (lambda: Block("grouped"), "attention.grouped"),
        (lambda: Block("cosine"), "attention.qk-norm"),
        (lambda: Block("capped"), "scores.capped"),
        (lambda: Block("gated"), "feedforward.gated"),
    ],
)
def test_a_design_is_a_variant_and_is_not_said_to_equal_torch(make, cause):
    report = check(make())
    assert report.verdict == "variant" and cause in ids(report), report
    assert (status(report, "layer.formula"), status(report, "torch.same-outputs")) == ("passed", "not run")


def test_an_unknown_design_is_left_unchecked():
    report = check(Block("own activation"))
    assert report.verdict == "unchecked" and "activation of its own" in report.findings[0].summary, report


def test_a_difference_without_a_known_cause_names_its_stage_and_its_smallest_input():
    (finding,) = check(Block("squared")).findings
    assert (finding.id, finding.stages) == ("unexplained", ["encoder.0.self"])
    assert f"[1, 2, {WIDTH}]" in finding.evidence  # with one key, any softmax gives 1


def test_harmless_things_are_notes():
    notes = {"parameters.spare", "positions.plain-attribute", "head.probabilities"}
    assert notes <= ids(check(Classifier()))
    assert "mask.finite-fill" in ids(check(Attention()))


@pytest.mark.parametrize(
    "module",
    [
        nn.Identity(),
        nn.GroupNorm(1, 5),
        nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 3)),
        nn.Embedding(10, 8),
        nn.LSTM(8, 8),
        nn.Conv2d(3, 4, 3),
        nn.Module(),
        Wrapped(),
    ],
    ids=lambda module: type(module).__name__,
)
def test_what_is_no_transformer_or_cannot_be_driven_is_unchecked(module):
    report = check(module)
    assert report.verdict == "unchecked"
    assert {outcome.status for outcome in report.clauses} == {"not run"}


def test_a_wiring_that_breaks_no_clause_is_named_as_a_doubt():
    report = check(Block("mixed norms"))
    assert report.verdict == "unchecked" and "wiring.norm-order" in report.findings[0].summary


def test_hints_reach_what_cannot_be_found():
    assert check(Wrapped(), call=lambda module, x: module({"vectors": x})).verdict == "conforms"
    assert check(Configured()).verdict == "unchecked"
    assert check(Configured(), example=((torch.zeros(2, 4, WIDTH), "encode"), {})).verdict == "conforms"
    assert "pad id 3, as stated" in check(Classifier(), pad_id=3).reading
    assert faults_in(check(Attention(), heads=4)) == {"attention.head-count"}
    assert faults_in(check(nn.Identity(), kind="positional")) == {"positions.missing"}


def test_allow_makes_a_fault_a_variant_and_warns_when_it_matches_nothing():
    assert check(Attention("gain"), allow=["attention.gain"]).verdict == "variant"
    with pytest.warns(UserWarning, match="softmax.axis.* matches no finding"):
        assert check(Attention("gain"), allow="softmax.axis").verdict == "deviates"
    with pytest.warns(UserWarning, match="reads as 'attention'"):
        check(Attention(), kind="decoder")


@pytest.mark.parametrize(
    "module, hints, message",
    [
        (3, {}, "got int"),
        ("model.py", {"call": print}, "call cannot reach the process"),
        (Attention(), {"kind": "layer"}, "kind is 'layer', expected one of"),
        (Attention(), {"heads": 0}, "heads is 0"),
        (Attention(), {"heads": 3}, "does not divide the width 16"),
        (Attention(), {"call": 1}, "call is 1"),
        (Attention(), {"example": torch.zeros(2)}, "must be a pair"),
    ],
)
def test_a_bad_argument_is_an_error_that_names_it(module, hints, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(module, **hints)


def test_a_module_past_the_limit_is_refused_before_any_work():
    (finding,) = check(nn.Linear(runner.PARAMETER_LIMIT, 2, device="meta")).findings
    assert finding.cause.blocks and f"the limit is {runner.PARAMETER_LIMIT:,}" in finding.summary

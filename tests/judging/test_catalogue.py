"""check() on the catalogue, with no hints: every fault gets its cause and no other, and no rewrite raises an alarm."""

import pytest
import torch
from torch import nn

from catalogue import BASE, FAULTS, REWRITES, combine
from catalogue.causes import CAUSE_OF
from tools.pairs import faults_in
from transformer_spec import check, impl
from transformer_spec.analysis import analyse
from transformer_spec.calling.hints import Hints
from transformer_spec.judging.causes import all_causes
from transformer_spec.judging.subjects import subjects_of
from transformer_spec.spec.subjects import build
from transformer_spec.tracing.borrow import borrow

INTRINSIC = {entry.name: entry for entry in FAULTS if entry.kind and entry.tag == "intrinsic"}
CONVENTIONS = "mask-inverted output-left-batch-first key-and-value-inputs-swapped norm-first always-causal"


def passed(report):
    return {outcome.id for outcome in report.clauses if outcome.status == "passed"}


def test_every_intrinsic_fault_has_an_expected_cause():
    assert INTRINSIC.keys() == CAUSE_OF.keys()
    assert set(CAUSE_OF.values()) <= all_causes().keys()


def test_a_norm_on_the_output_breaks_the_tutorials_contract_and_is_a_design_elsewhere():
    report = check(next(entry for entry in FAULTS if entry.name == "norm-on-the-branch-only").module())
    assert (report.verdict, report.findings[0].id) == ("variant", "wiring.norm-before-residual")


@pytest.mark.parametrize("name", INTRINSIC)
def test_a_fault_gets_its_cause_with_evidence(name):
    report = check(INTRINSIC[name].module())
    assert (report.verdict, faults_in(report)) == ("deviates", {CAUSE_OF[name]})
    assert report.findings[0].evidence
    assert report.findings[0].clause in {outcome.id for outcome in report.clauses if outcome.status == "failed"}


@pytest.mark.parametrize("entry", REWRITES, ids=repr)
def test_a_rewrite_conforms(entry):
    assert check(entry.module()).verdict == "conforms"


@pytest.mark.parametrize("entry", [entry for entry in FAULTS if entry.name in CONVENTIONS.split()], ids=repr)
def test_a_breach_of_impls_contract_is_a_convention_in_a_stranger(entry):
    assert check(entry.module()).verdict == "conforms"


@pytest.mark.parametrize(
    "first, second",
    [
        ("scale-missing", "merge-by-bare-reshape"),
        ("softmax-over-queries", "norm-sample-variance"),
        ("mask-tiny-fill", "residuals-missing"),
        ("dropout-on-in-eval", "one-norm-built-for-two"),
        ("self-attention-shortcut-misordered", "mask-after-softmax"),
    ],
)
def test_two_faults_get_both_causes(first, second):
    report = check(combine(INTRINSIC[first], INTRINSIC[second]).module())
    assert faults_in(report) == {CAUSE_OF[first], CAUSE_OF[second]}


@pytest.mark.parametrize(
    "name, kind",
    [
        ("keys-reshaped-with-query-length", "model"),
        ("positions-overwrite-the-input", "model"),
        ("output-projected-twice", "encoder_layer"),
    ],
)
def test_a_fault_keeps_its_cause_in_a_larger_module(name, kind):
    assert faults_in(check(INTRINSIC[name].module(kind))) == {CAUSE_OF[name]}


def test_a_model_may_add_positions_to_its_own_embeddings_in_place():
    report = check(INTRINSIC["positions-added-in-place"].module("model"))
    assert report.verdict == "conforms"
    assert {"torch.same-gradients", "positions.formula"} <= passed(report)


def test_the_same_cause_in_every_layer_is_one_finding_at_its_line():
    (finding,) = (f for f in check(INTRINSIC["softmax-over-heads"].module("encoder")).findings if f.severity == "fault")
    assert finding.stages == ["encoder.0.self", "encoder.1.self"]
    assert [place.path for place in finding.places] == ["layers.0.self_attn", "layers.1.self_attn"]
    with open(finding.places[0].file, encoding="utf-8") as source:
        assert ".softmax(" in source.readlines()[finding.places[0].line - 1]


def test_constants_are_solved_for():
    assert check(INTRINSIC["wrong-base"].module()).findings[0].summary == "The base is 1000, not 10000."
    assert "set to -1e-09" in check(INTRINSIC["mask-tiny-fill"].module()).findings[0].summary


@pytest.mark.parametrize("kind", ["attention", "encoder_layer", "decoder_layer", "encoder", "decoder"])
def test_discovery_agrees_with_the_explicit_map(kind):
    explicit = build(kind)
    with borrow(explicit.module) as borrowed:
        found = subjects_of(analyse(borrowed, Hints())).layers
        assert (found.kind, found.design) == (kind, explicit.design)
        assert (set(found.padded), set(found.paired)) == (set(explicit.padded), set(explicit.paired))
        torch.testing.assert_close(found.weights(), explicit.weights(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make, kind",
    [
        (lambda: impl.Transformer(15, 18, 6, 16, 2, 1, 1, 24), "model"),
        (lambda: impl.Translator(15, 18, 16, 2, 1, 24, fused=True), "model"),
        (lambda: BASE.module("decoder_layer"), "decoder_layer"),
        (lambda: nn.MultiheadAttention(16, 4), "attention"),
        (lambda: nn.MultiheadAttention(16, 2, bias=False, kdim=12, vdim=10, batch_first=True), "attention"),
        (lambda: nn.MultiheadAttention(16, 2, add_bias_kv=True, add_zero_attn=True), "attention"),
        (lambda: nn.TransformerEncoderLayer(16, 4, 24, 0.1, "gelu", 1e-3, True, True), "encoder_layer"),
        (lambda: nn.TransformerDecoderLayer(16, 4, 24, bias=False), "decoder_layer"),
        (lambda: nn.Transformer(16, 4, 1, 1, 24, batch_first=True), "transformer"),
    ],
)
def test_impl_and_torch_conform(make, kind):
    report = check(make())
    assert (report.verdict, report.kind) == ("conforms", kind)
    assert {"torch.same-outputs", "torch.same-gradients", "mask.padding-is-invisible"} <= passed(report)


def test_a_second_fault_does_not_turn_the_layout_round():
    named = {entry.name: entry for entry in FAULTS}
    both = combine(named["merge-by-bare-reshape"], named["feed-forward-bias-dropped"])
    assert faults_in(check(both.module())) == {"attention.head-merge", "parameters.unused"}

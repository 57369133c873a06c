"""`check` holds an attention function to torch as a black box, alone and inside a model."""

import plain
import pytest
import torch
from tiling.tiles import biased, centred, in_numpy, online, packed, positions_first, with_backward

from transformer_spec import check
from transformer_spec.impl.modern.tiled import tiled_attention


def faults(report):
    return [(each.id, each.summary) for each in report.findings if each.severity == "fault"]


@pytest.mark.parametrize(
    "kernel",
    [
        tiled_attention,
        online(),
        online("log-sum"),
        with_backward(),
        in_numpy,
        positions_first,
        packed,
        biased(False),
        centred,
    ],
)
def test_a_sound_kernel_conforms(kernel):
    report = check(kernel)
    assert (report.verdict, report.kind) == ("conforms", "kernel"), report


@pytest.mark.parametrize(
    ("kernel", "cause", "said"),
    [
        (lambda q, k, v: v.mean(-2, keepdim=True).expand_as(q), "ignores-the-scores", ""),
        (online("last tile dropped"), "last-tile", "from length 17 on"),
        (online("last tile dropped", 64), "last-tile", "from length 65 on"),
        (online("sum not rescaled"), "between-tiles", "from length"),
        (online("unscaled"), "scale", "not scaled"),
        (online("fixed scale"), "scale", "for width 16"),
        (online("scale ignored"), "scale", "that is given"),
        (online("causal by tile"), "mask", "causal flag, from length 17"),
        (online("no maximum"), "extreme-scores", "very large"),
        (online("starts at zero"), "extreme-scores", "very negative"),
        (online("first row's keys"), "shapes", "several rows"),
        (online("groups tiled"), "shapes", "key heads"),
        (online("loop bound by q"), "unequal-lengths", ""),
        (online("window ignored"), "mask", "no effect"),
        (online("window grows"), "mask", "window of 3"),
        (online("documents leak"), "documents-mix", ""),
        (online("strides"), "strides", "its inputs"),
        (online("overwrites"), "leaves-a-trace", "overwrites Q"),
        (with_backward("dq unscaled"), "backward", "dq lacks the scale"),
        (online("rounds"), "low-precision", "at any length"),
        (online("log-sum in two bases"), "log-sum", ""),
        (biased(True), "bias-scaled", ""),
        (with_backward("usual scale"), "backward", "dq is wrong"),
        (with_backward("mask lost"), "backward", "dq is wrong"),
        (with_backward("upstream strides"), "strides", "gradients"),
    ],
)
def test_a_fault_is_named(kernel, cause, said):
    report = check(kernel)
    assert [id for id, _ in faults(report)] == [f"kernel.{cause}"] and said in faults(report)[0][1], report
    assert report.findings[0].clause and report.findings[0].places[0].line


def test_a_kernel_for_self_attention_alone_gets_a_note_and_no_pass_for_other_lengths():
    report = check(online("length of q"))
    assert [(each.id, each.severity) for each in report.findings] == [("kernel.equal-lengths-only", "note")]
    assert {each.id: each.status for each in report.clauses}["kernel.unequal-lengths"] == "not run"


def test_a_tile_that_is_all_hidden_must_give_no_nan():
    assert "kernel.mask" in dict(faults(check(online("hidden tile"))))


def test_sums_in_float16_are_found():
    def attention(q, k, v):
        return online()(q, k, v * 2.0**15) / 2.0**15

    assert [*dict(faults(check(attention)))] == ["kernel.half-precision"]


def test_a_window_of_its_own_is_a_design_and_blocks_are_no_pass():
    assert check(lambda q, k, v: online()(q, k, v, True, 24)).verdict == "variant"
    blocks = check(lambda q, k, v: torch.cat([*map(online(), *(each.split(32, 2) for each in (q, k, v)))], 2))
    assert blocks.verdict == "unchecked" and "blocks of 32" in str(blocks)


def test_what_is_no_softmax_attention_is_not_blamed():
    assert check(lambda q, k, v: q.sigmoid() @ (k.sigmoid().mT @ v)).verdict == "unchecked"


def test_a_function_in_one_piece_gets_the_clauses_of_kernels_too():
    def attention(q, k, v):
        return (q @ k.mT / q.size(-1) ** 0.5).softmax(-1) @ v

    passed = {each.id for each in check(attention).clauses if each.status == "passed"}
    assert {"kernel.extreme-scores", "layer.formula"} <= passed


flash = None


class Tiled(plain.Attention):
    def mix(self, q, k, v):
        return self.o(flash(q, k, v, True).transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("kernel", "found"),
    [
        (online(tile=4), []),
        (with_backward(), []),
        (online("starts at zero", 4), ["kernel.extreme-scores"]),
        (online("unscaled", 4), ["attention.scale"]),
    ],
)
def test_a_kernel_inside_a_model(kernel, found, monkeypatch):
    monkeypatch.setitem(globals(), "flash", kernel)
    report = check(plain.Model(lambda: plain.Layer(Tiled())))
    assert [*dict(faults(report))] == found and bool(report) != bool(found), report
    assert flash is kernel


def test_a_helper_that_is_no_kernel_carries_no_blame_under_a_guessed_layout():
    def capped(q, k, v):
        return (q @ k.mT).tanh().softmax(-1) @ v

    assert "kernel.ignores-the-scores" not in dict(faults(check(capped)))

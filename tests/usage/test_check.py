"""`check` finds a cache, a loop and a loss with no hint, and leaves the module as it was."""

import plain
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from transformer_spec import check
from transformer_spec.calling.hints import Hints
from transformer_spec.judging.clauses import usage_clauses
from transformer_spec.judging.usage import WHAT, examine_usage
from transformer_spec.laws.usage.prepare import prepared
from transformer_spec.spec.usage.subjects import LOOPS, borrowed_as
from transformer_spec.tracing.borrow import borrow
from usage import caches, loops, losses
from usage.catalogue import convention_of, examined, passed
from usage.decoder import Plain, Tuples


class Everything(loops.Sampler):
    def forward(self, ids, past_key_values=None, labels=None):
        logits, kept = self.run(ids, past_key_values)
        return {"loss": None if labels is None else losses.shifted(logits, labels), "logits": logits, "past": kept}


def faults(report):
    return [finding.id for finding in report.findings if finding.severity == "fault"]


def test_check_runs_the_clauses_of_all_three():
    report = check(Everything(scheme="learned"))
    held = {outcome.id for outcome in report.clauses if outcome.status == "passed"}
    assert not faults(report)
    assert {"cache.uneven-chunks", "generation.greedy-is-argmax", "loss.ignored-labels-do-not-count"} <= held


def test_check_names_a_fault_of_the_cache_once():
    report = check(loops.Flagged("top left", scheme="learned"))
    assert faults(report) == ["cache.causal-mask-top-left"]
    assert "cache.token-by-token" in {outcome.id for outcome in report.clauses if outcome.status == "failed"}


def test_check_takes_a_free_function():
    def one_too_many(model, idx, max_new_tokens):
        return loops.with_context(model, idx, max_new_tokens + 1, 48)

    assert faults(check(Plain(scheme="learned"), generate=one_too_many)) == ["generation.length-limit"]


@pytest.mark.parametrize("build", [caches.InputPos, caches.StartPos, caches.AlwaysOn, losses.LastUnlessAsked])
def test_a_module_that_needs_more_than_its_input_gets_a_full_pass(build):
    module, plain = build(), Plain().double()
    plain.load_state_dict(module.state_dict())
    ids = torch.arange(10).view(2, 5)
    with borrow(module) as borrowed:
        call = prepared(borrowed, Hints()).call
        for _ in range(2):
            torch.testing.assert_close(call(module, ids), plain(ids))


@pytest.mark.parametrize("build", [caches.InputPos, caches.StartPos, caches.OneAtATime, caches.AlwaysOn])
def test_a_cache_that_every_pass_writes_to_is_no_fault(build):
    report = check(build())
    assert not faults(report)
    assert any(phrase.startswith("cache: ") for phrase in report.reading)


def test_any_other_module_keeps_its_hints():
    for module in (Tuples(), caches.Flag(), caches.CallerCounts(), losses.Labelled()):
        with borrow(module) as borrowed:
            assert prepared(borrowed, Hints()) == Hints()


@pytest.mark.parametrize("build", [loops.Flagged, caches.StartPos])
def test_a_cache_in_use_comes_back_as_it_was(build):
    module, ids = build(), torch.arange(10).view(2, 5)

    def step(start, stop):
        return module(ids[:, start:stop], True if build is loops.Flagged else start)

    with torch.no_grad():
        step(0, 3)
        examined(module)
        torch.testing.assert_close(step(3, 5), module.run(ids)[0][:, 3:])


def test_the_fingerprint_follows_the_weights():
    module = Everything()
    with borrow(module) as borrowed:
        usage, _ = examine_usage(borrowed, convention_of(module, Hints()), Hints())
        prints = []
        for seed in (1, 2, 1):
            borrowed.randomise(seed)
            prints.append(usage.fingerprint())
    assert prints[0].keys() == {"cache", "generate", "loss"}
    for name, first in prints[0].items():
        assert first.equal(prints[2][name]) and not first.equal(prints[1][name])


def test_every_clause_holds_on_one_of_our_own_models():
    held = {}
    for name in LOOPS:
        with borrowed_as(name) as (passes, hints):
            held[name] = passed(examine_usage(passes.borrowed, passes.whole, hints)[0])
    assert set().union(*held.values()) == usage_clauses().keys() == WHAT.keys()
    assert {
        "cache.keeps-padding-hidden",
        "generation.rows-stop-at-their-end",
        "generation.padded-row-equals-alone",
        "loss.ignored-labels-do-not-count",
    } <= held["translator"] & held["modern"]


class Stepwise(plain.Attention):
    """With no mask, since a single token needs none."""

    def __init__(self):
        super().__init__()
        self.keys, self.values = (torch.zeros(8, plain.H, 64, plain.E) for _ in "kv")

    def forward(self, x, start_pos: int):
        batch, length, _ = x.shape
        assert length == 1, "one token at a time"
        stop = start_pos + length
        self.keys[:batch, :, start_pos:stop] = self.heads(self.k(x))
        self.values[:batch, :, start_pos:stop] = self.heads(self.v(x))
        return self.mix(self.heads(self.q(x)), self.keys[:batch, :, :stop], self.values[:batch, :, :stop])


class StepwiseUnscaled(Stepwise):
    def scores(self, q, k):
        return q @ k.mT


def test_code_that_takes_one_token_is_held_to_the_formula():
    check(Stepwise()).assert_conforms()
    assert [each.id for each in check(StepwiseUnscaled()).findings if each.severity == "fault"] == ["attention.scale"]


def test_a_cache_for_one_row_is_tried_on_one_and_an_idle_argument_is_not_blamed():
    class OneRow(Tuples):
        def forward(self, ids, past_kv=None, use_cache=False, kv_lens=None):
            assert past_kv is None or len(ids) == 1
            return super().forward(ids, None, past_kv, use_cache)

    report = check(OneRow())
    assert report and "cache: past_kv, use_cache" in report.reading, report
    assert "not exercised: the cache on a batch (it could be called on one row only)" in report.reading


def test_a_required_block_mask_is_supplied():
    class Flexible(plain.Attention):
        def forward(self, mask: BlockMask, x):
            q, k, v = (self.heads(project(x)) for project in (self.q, self.k, self.v))
            return self.o(flex_attention(q, k, v, block_mask=mask).transpose(1, 2).flatten(2))

    report = check(Flexible())
    assert report and "causal" in report.reading, report

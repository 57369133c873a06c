"""What cannot be judged is reported as not exercised, and never as a fault or a pass."""

from functools import partial

import pytest
import torch

from transformer_spec.judging.usage import WHAT
from usage import caches, loops, losses
from usage.catalogue import examined, passed
from usage.decoder import Attention, Body, Plain, Tuples


class CallerAdvances(Body):
    class StepCache:
        def __init__(self):
            self.entries, self.offset = None, 0

    def new_cache(self):
        return self.StepCache()

    def forward(self, ids, cache=None):
        logits, kept = self.run(ids, cache and cache.entries, start=cache.offset if cache else 0)
        if cache:
            cache.entries = kept
        return logits


class UnknownMask(Attention):
    def forward(self, x, past=None, mask=None):
        return super().forward(x, past)


def endless(model, ids):
    while True:
        model(ids)


def idle(model, ids, max_new_tokens):
    while True:
        ids = ids + 0


def own_first_token(model, ids, max_new_tokens):
    return loops.with_context(model, torch.cat([torch.ones_like(ids[:, :1]), ids], 1), max_new_tokens, 48)[:, 1:]


def text(model, prompt, max_new_tokens):
    return prompt.split()


def fixed_temperature(model, ids, max_new_tokens):
    for _ in range(max_new_tokens):
        ids = torch.cat([ids, torch.multinomial((model(ids)[:, -1] / 0.8).softmax(-1), 1)], 1)
    return ids


CASES = {
    "chunks refused": (caches.RefusesChunks, None, "cache.uneven-chunks", "one token at a time"),
    "chunks that fail aloud": (partial(Tuples, "square mask"), None, "cache.uneven-chunks", "RuntimeError"),
    "scales that follow the length": (caches.Rescaled, None, "cache.past-a-window", "depends on the length"),
    "an argument that is ignored": (caches.IgnoresIt, None, "cache.token-by-token", "depends on what was cached"),
    "a counter for the caller": (CallerAdvances, None, "cache.token-by-token", "advance the cache's `offset`"),
    "a mask for the caller": (
        partial(UnknownMask, "top left"),
        None,
        "cache.token-by-token",
        "`mask` was not understood",
    ),
    "a loop with no limit": (Plain, endless, "generation.limit-is-exact", "cut off after"),
    "a loop that does nothing": (Plain, idle, "generation.greedy-is-argmax", "cut off"),
    "a loop that adds to the prompt": (Plain, own_first_token, "generation.greedy-is-argmax", "called otherwise"),
    "a loop over text": (Plain, text, "generation.greedy-is-argmax", "it fails with"),
    "a fixed temperature": (Plain, fixed_temperature, "sampling.draws-from-the-softmax", "a distribution of its own"),
    "another loss": (
        partial(losses.Labelled, losses.focal),
        None,
        "loss.is-next-token-cross-entropy",
        "no cross-entropy",
    ),
}


@pytest.mark.parametrize("build, generate, id, reason", CASES.values(), ids=CASES)
def test_what_cannot_be_judged_is_not_exercised(build, generate, id, reason):
    torch.manual_seed(0)
    usage, evidence = examined(build(), generate=generate)
    assert all(finding.cause.blocks for finding in evidence.findings)
    assert any(line.startswith(WHAT[id]) and reason in line for line in evidence.not_exercised), evidence
    assert usage.outcomes[id][0] == "not run" and reason in usage.outcomes[id][1]


def test_a_module_with_none_of_the_three_offers_nothing():
    usage, evidence = examined(Plain())
    assert not (usage.offers or usage.outcomes or evidence.phrases or evidence.not_exercised)


def test_the_arguments_that_were_passed_are_listed():
    assert set(examined(Tuples())[1].exercised) == {"past_key_values", "use_cache"}


def test_an_argument_of_a_loop_that_is_not_known_is_listed():
    _, evidence = examined(Tuples(), generate=loops.either_way)
    assert not evidence.findings and evidence.not_exercised == ("`typical_p` of either_way()",)


def test_a_loop_whose_options_take_one_row_is_judged_on_one():
    def one_row(model, ids, max_new_tokens, top_k=None, eos_id=None):
        for _ in range(max_new_tokens):
            logits = model(ids)[:, -1]
            if top_k:
                logits.masked_fill(logits < logits.topk(top_k).values[:, -1], -torch.inf)
            ids = torch.cat([ids, torch.multinomial(logits.softmax(-1), 1)], 1)
            if eos_id and ids[:, -1].item() == eos_id:
                break
        return ids

    usage, evidence = examined(Plain(), generate=one_row)
    assert [finding.summary for finding in evidence.findings] == ["Top-k has no effect."]
    assert "generation.rows-stop-at-their-end" in passed(usage)

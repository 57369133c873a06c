"""However a sentence is cut into calls, a cache must give the result of the module's own full pass."""

import contextlib
from dataclasses import replace
from functools import partial

import torch

from transformer_spec.core.clause import Broken, Need, NotRun, clause
from transformer_spec.core.compare import difference
from transformer_spec.laws.usage import cache_causes as causes
from transformer_spec.laws.usage import names
from transformer_spec.laws.usage.cache import empty_cache, resets, set_up_cache
from transformer_spec.laws.usage.cache_faults import why_it_differs
from transformer_spec.laws.usage.cache_runs import expected_of, fed
from transformer_spec.laws.usage.cache_search import PROBE
from transformer_spec.laws.usage.cache_singly import lost_entries
from transformer_spec.laws.usage.passes import NotOffered, prefix
from transformer_spec.tracing.ops import REFUSALS, defined_at, describe, place_of

law = partial(clause, source="the module's own full pass", needs=[Need.CACHE], met_in="cache.py:Cache")
LONG, WIDEST_WINDOW = 40, 512
ACROSS_CHUNKS = 126, 1, 1, 1, 1  # a recurrent layer's chunks of 2 to 128 all end at 128
WINDOW = names.pattern(r"window|chunk_size$|^local")


def hold(cache, sentence, chunks):
    """Feed the sentence in chunks of these sizes, and compare each output with the full pass at the same positions."""
    whole = expected_of(cache.passes, sentence, chunks)
    run = fed(cache.passes, cache.protocol, sentence, chunks, whole)
    if not run.holds:
        raise Broken(why_it_differs(cache, sentence, chunks, run))


def hold_if_it_runs(cache, sentence, chunks):
    try:
        hold(cache, sentence, chunks)
    except Broken:
        raise
    except REFUSALS:
        return False
    return True


def needs_a_full_pass(cache):
    if cache.passes.singly:
        raise NotOffered("it has no full pass to compare with")


@law(
    "cache.token-by-token",
    why="Training uses the full pass and generation the cache, so a difference shows only as worse text.",
    formula="step(x[t], cache of x[:t]) = forward(x)[t]",
)
def test_a_cache_fed_token_by_token_gives_the_full_pass(cache):
    """Fed one token at a time, a cache gives the output of one full pass."""
    passes, said = cache.passes, f"cache: {cache.protocol}"
    if passes.singly:
        if fault := lost_entries(passes, cache.protocol):
            raise Broken(fault)
        said += "; it has no full pass, so each step was held to the entries of the steps before"
    else:
        hold(cache, passes.case(sum(cache.chunks)), cache.chunks)  # after a prompt, a step tells most about a cause
        hold_single_steps(cache)
    passes.note(said, *cache.protocol.arguments)


def hold_single_steps(cache):
    sentence = cache.passes.case(sum(PROBE))
    if cache.chunks == PROBE:
        hold(cache, cache.passes.case(3), (1, 1, 1))
        if sentence.pairs:  # if it is causal without a mask too, so must its cache be
            hold_if_it_runs(cache, sentence.unmasked(), PROBE)
        return
    try:
        hold(cache, sentence, PROBE)
    except (Broken, NotRun):
        raise
    except REFUSALS as error:  # a cache may fail aloud on chunks, but one that fails on a token cannot generate
        if cache.doubt:
            raise
        evidence = f"Observed: chunks of {list(cache.chunks)} give the full pass, and chunks of {list(PROBE)} raise."
        raise Broken(causes.STEP_FAILS.seen(describe(error), evidence, [place_of(error)])) from None


@law(
    "cache.uneven-chunks",
    why="A single new token needs no causal mask, so only a chunk shows a mask that is missing or misaligned.",
    met_in="translator.py:Translator.decode",
)
def test_a_cache_fed_in_chunks_gives_the_full_pass(cache):
    """Fed in chunks of any sizes, a cache gives the output of one full pass."""
    needs_a_full_pass(cache)
    hold(cache, cache.passes.case(8), (3, 2, 3))


@law(
    "cache.keeps-padding-hidden",
    why="The mask must go on covering keys that are no longer among the inputs.",
    met_in="translator.py:Translator.decode",
)
def test_cached_padding_stays_hidden(cache):
    """Padding that the full pass hides stays hidden once its keys are in the cache."""
    needs_a_full_pass(cache)
    passes = cache.passes
    if not (passes.pads("x") or passes.pads("memory") or "memory" in passes.whole.pad_ids):
        raise NotOffered("it takes no padding")
    for first in 0, 1:  # a query that sees nothing but padding may give NaN, which would spread
        if passes.full(sentence := padded(passes, first)).isfinite().all():
            break
    try:
        hold(cache, sentence, (4, 1, 1))
    except Broken:
        raise
    except (RuntimeError, ValueError, AssertionError):  # its mask may cover the new keys only
        hold(replace(cache, protocol=replace(cache.protocol, new_keys_only=True)), sentence, (4, 1, 1))


def padded(passes, first):
    """Two positions of the last row, from the `first` on, and the end of the first row's source."""
    sentence = passes.case(6, batch=max(passes.batch, 2))
    padding = {stream: torch.zeros(x.shape[:2], dtype=torch.bool) for stream, x in sentence.inputs.items()}
    padding["x"][-1, first : first + 2] = True
    padding.get("memory", torch.zeros(1, 2))[0, -2:] = True
    taken = {stream: mask for stream, mask in padding.items() if stream != "x" or passes.pads("x")}
    return sentence.with_masks(taken, sentence.pairs)


@law("cache.past-a-window", why="A cache that drops or overwrites old keys is right until it is full.")
def test_a_cache_holds_past_a_window(cache):
    """On a long input, and across the edge of a window or a chunk, a cache gives the output of one full pass."""
    needs_a_full_pass(cache)
    passes = cache.passes
    windows = [value for name, value in passes.numbers if WINDOW(name) and 2 < value <= WIDEST_WINDOW]
    window = min((each for each in windows if each < LONG or passes.affords(each)), default=0)
    for length in sorted({max(window + 4, LONG), min(passes.context or LONG, LONG), window + 4}, reverse=True):
        if length > 8 and passes.runs(sentence := passes.case(length, batch=1)):
            break
    else:
        raise NotRun("its full pass takes no more than 8 positions")
    hold(cache, sentence, (length - 2, 1, 1))
    if 0 < window <= length - 4:
        hold(cache, prefix(sentence, window + 4), (window - 1, 1, 1, 1, 1, 1))
        hold_if_it_runs(cache, prefix(sentence, window + 4), (window - 1, 3, 2))
    if passes.may_recur and hold_if_it_runs(cache, passes.case(sum(ACROSS_CHUNKS), batch=1), ACROSS_CHUNKS):
        length = max(length, sum(ACROSS_CHUNKS))
    passes.note(f"cache tried up to {length} positions")


@law(
    "cache.second-prompt",
    why="A counter or a source that survives spoils every answer but the first, which is the one that gets tested.",
)
def test_a_second_prompt_starts_afresh(cache):
    """Once the cache is new or emptied, a second prompt owes nothing to the first."""
    passes, protocol, module = cache.passes, cache.protocol, cache.passes.borrowed.module
    if not (protocol.holder or protocol.positions or resets(module) or names.methods(module, names.SET_UP)):
        raise NotRun("no way to empty the cache was found")
    first, second, chunks = passes.case(4), passes.case(3, seed=1), (1, 1, 1) if passes.singly else (2, 1)
    feed_the_second = partial(fed, passes, protocol, second, chunks, expected_of(passes, second, chunks))
    passes.borrowed.reset()
    protocol.begin(first)
    list(protocol.steps(first, (1, 1, 1, 1) if passes.singly else (3, 1)))
    empty_cache(module)
    run = None
    with contextlib.suppress(*REFUSALS):  # emptying may take the cache away
        run = feed_the_second(fresh=False) if resets(module) else None
    if run is None:
        set_up_cache(module, len(first.x), first.sizes.length)
        run = feed_the_second(fresh=False)
    if run.holds:
        return
    if not feed_the_second().holds:
        raise NotRun("it differs on a first prompt already")
    emptied = "the cache was emptied" if resets(module) or protocol.holder else "positions went back to 0"
    evidence = f"Observed: alone, the second prompt gives the full pass's result. After the first, and after {emptied}"
    evidence += f", it is off by {difference(*run.joined()):.2g}."
    raise Broken(causes.STALE.seen("", evidence, [defined_at(each) for each in resets(module)[:1] or [module]]))

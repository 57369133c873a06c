"""Find a module's cache, generation loops and loss, and run the clauses of `spec/usage/` on each."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from ..analysis import Analysis
from ..calling.convention import Convention
from ..calling.hints import Hints
from ..core.causes import Cause, Finding
from ..core.clause import Broken, NotRun
from ..core.evidence import Evidence
from ..core.needs import Need
from ..core.usage import Usage
from ..laws.usage.cache_faults import cache_of
from ..laws.usage.cache_search import has_cache
from ..laws.usage.generation import Generation
from ..laws.usage.loop import Layout, Option
from ..laws.usage.loop_reading import Runaway, find_generation
from ..laws.usage.loop_search import loops_of
from ..laws.usage.loss import find_loss
from ..laws.usage.loss_reading import Scored
from ..laws.usage.passes import NotOffered, Passes
from ..laws.usage.prepare import from_a_prompt, passes_of
from ..laws.usage.sampling import Drawn, plain_draw
from ..laws.usage.script import CutOff
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, defined_at, describe
from .clauses import usage_clauses
from .running import STATUSES

Result = TypeVar("Result")
STEPS, GREEDY, LIMIT = "cache.token-by-token", "generation.greedy-is-argmax", "generation.limit-is-exact"
SOFTMAX, CROSS_ENTROPY = "sampling.draws-from-the-softmax", "loss.is-next-token-cross-entropy"
# Each finishes the sentence "Not tried: ...".
WHAT = {
    STEPS: "the cache, token by token",
    "cache.uneven-chunks": "the cache, in chunks",
    "cache.keeps-padding-hidden": "the cache, with padding",
    "cache.past-a-window": "the cache, on a long input",
    "cache.second-prompt": "the cache, on a second prompt",
    GREEDY: "greedy generation",
    LIMIT: "the limit on generation's length",
    "generation.rows-stop-at-their-end": "generation's end token",
    "generation.padded-row-equals-alone": "generation from padded prompts",
    "generation.calls-are-independent": "a second generation",
    "generation.crop-keeps-the-newest": "generation past the context",
    "generation.beams-keep-the-best": "beam search",
    SOFTMAX: "sampling",
    "sampling.temperature-divides-logits": "temperature",
    "sampling.top-k-keeps-k": "top-k",
    "sampling.top-p-keeps-the-nucleus": "top-p",
    "sampling.min-p-keeps-the-likely": "min-p",
    "sampling.penalty-lowers-repeats": "the repetition penalty",
    CROSS_ENTROPY: "the loss",
    "loss.ignored-labels-do-not-count": "the loss with ignored labels",
    "loss.every-label-weighs-the-same": "the loss on many tokens",
    "loss.mask-hides-labels": "the loss's mask",
    "loss.has-its-gradient": "the loss's gradient",
}


def _unread(part: str, name: str) -> Cause:
    does = f"Its {name} was tried and not understood: {{no call that was tried gave a known result}}."
    fix = f"Test it yourself, and pass `allow=['unchecked.{part}']` to gate on the rest."
    return Cause(f"unchecked.{part}", does, f"A pass should cover the {name}.", fix, "note", blocks=True)


CACHE, LOOP, LOSS = _unread("cache", "cache"), _unread("generation", "generation loop"), _unread("loss", "loss")
UNREAD = {STEPS: CACHE, GREEDY: LOOP, CROSS_ENTROPY: LOSS}


@dataclass
class Log:
    offers: set[Need] = field(default_factory=set)
    outcomes: dict[str, tuple[str, str]] = field(default_factory=dict)
    untried: dict[str, str] = field(default_factory=dict)  # the reason, by clause
    findings: list[Finding] = field(default_factory=list)
    samples: dict[str, Callable[[], Tensor]] = field(default_factory=dict)

    def attempt(self, id: str, step: Callable[..., Result], *args: Any) -> Result | None:
        """A step towards a clause. A call that the module refuses was a guess, so it is no fault."""
        try:
            return step(*args)
        except (Broken, Runaway):
            raise
        except NotOffered as reason:
            self._keep(id, "not run", str(reason))
        except NotRun as reason:
            self._give_up(id, str(reason))
        except CutOff:
            self._give_up(id, "it did not stop, and was cut off")
        except REFUSALS as error:
            self._give_up(id, f"it raises {describe(error)}")
        return None

    def run(self, id: str, tested: object) -> bool:
        """Whether the clause holds."""
        try:
            holds = self.attempt(id, _on_any_batch, usage_clauses()[id].function, tested)
        except Broken as broken:
            self.findings += [replace(each, clause=id) for each in broken.findings]
            self._keep(id, "failed", str(broken))
            return False
        if holds:
            self._keep(id, "passed", "")
        return bool(holds)

    def _give_up(self, id: str, reason: str) -> None:
        self.untried.setdefault(id, reason)
        self._keep(id, "not run", reason)

    def _keep(self, id: str, status: str, detail: str) -> None:
        """Several loops share a clause."""
        both = self.outcomes.get(id, (status, detail)), (status, detail)
        self.outcomes[id] = min(both, key=lambda each: STATUSES.index(each[0]))


def with_usage(analysis: Analysis, progress: Callable[[str], object]) -> Analysis:
    convention = analysis.reading.convention
    if analysis.masks is None or convention.is_recorded:  # a layer's cache is its model's matter
        return analysis
    progress("trying the cache, the generation loop and the loss")
    with analysis.borrowed.at_full_depth():  # a cache has a place for each layer
        usage, evidence = examine_usage(analysis.borrowed, convention, analysis.hints, not analysis.reading.is_whole)
    findings = *analysis.findings, *evidence.findings
    return replace(analysis, usage=usage, findings=findings, evidence=(*analysis.evidence, evidence))


def examine_usage(
    borrowed: Borrowed, convention: Convention, hints: Hints, may_recur: bool = False
) -> tuple[Usage, Evidence]:
    passes, log = replace(passes_of(borrowed, convention, hints), may_recur=may_recur), Log()
    if has_cache(passes):
        _examine_cache(passes, log)
    for name, function in loops_of(passes, hints).items():
        _examine_loop(from_a_prompt(passes), name, function, log)
    if loss := find_loss(passes):
        _examine_loss(Scored(loss, hints), log)
    borrowed.reset()
    evidence = Evidence(
        findings=(*log.findings, *_not_understood(passes, log)),
        phrases=tuple(dict.fromkeys(filter(None, passes.notes.phrases))),
        not_exercised=(*(f"{WHAT[id]} ({reason})" for id, reason in log.untried.items()), *passes.notes.left_out),
        exercised=tuple(dict.fromkeys(passes.notes.passed)),
    )
    return Usage(frozenset(log.offers), log.outcomes, log.samples), evidence


def _others(first: str) -> list[str]:
    """The further clauses of its topic. They would only repeat its failure, under other names."""
    return [id for id in usage_clauses() if id != first and id.partition(".")[0] == first.partition(".")[0]]


def _examine_cache(passes: Passes, log: Log) -> None:
    log.offers.add(Need.CACHE)
    if not (cache := log.attempt(STEPS, cache_of, passes)):
        return
    for id in STEPS, *_others(STEPS):
        log.run(id, cache)
        if log.findings:
            return
    if STEPS not in log.untried:
        log.samples["cache"] = cache.sample


def _examine_loop(passes: Passes, name: str, function: Callable[..., Any], log: Log) -> None:
    log.offers.add(Need.GENERATION)
    try:
        generation = log.attempt(GREEDY, find_generation, passes, name, function)
    except Runaway as runaway:
        if Option.LIMIT in runaway.generation.loop.options:
            log.run(LIMIT, runaway.generation)
        else:
            log.attempt(LIMIT, runaway.give_up)
        return
    if not generation:
        return
    if unknown := generation.loop.unknown:
        passes.notes.left_out.append(f"{', '.join(f'`{each}`' for each in unknown)} of {name}()")
    if log.run(GREEDY, generation):
        log.samples[name] = generation.sample
        for id in _others(GREEDY):
            log.run(id, generation)
    plain = log.attempt(SOFTMAX, plain_draw, generation) if generation.loop.samples else None
    for id in _others(SOFTMAX) if plain and log.run(SOFTMAX, plain) else ():
        log.run(id, plain)


def _on_any_batch(clause: Callable[[Any], None], tested: object) -> bool:
    """Many loops take a batch until an option is set."""
    try:
        clause(tested)
    except RuntimeError:
        if not isinstance(tested, Generation | Drawn) or tested.loop.layout is not Layout.BATCH:
            raise
        clause(tested.row_by_row())
    return True


def _examine_loss(scored: Scored, log: Log) -> None:
    log.offers.add(Need.LOSS)
    holds = log.run(CROSS_ENTROPY, scored)
    if log.outcomes[CROSS_ENTROPY][0] != "not run":
        case, draws = scored.sample
        log.samples["loss"] = partial(scored.loss, case, draws[0])
    for id in _others(CROSS_ENTROPY) if holds else ():
        log.run(id, scored)


def _not_understood(passes: Passes, log: Log) -> Iterator[Finding]:
    """An encoder may take the arguments of a cache or a loss that serve only its decoding sibling."""
    open_ = [id for id in UNREAD if id in log.untried and log.outcomes[id][0] == "not run"]
    if open_ and _predicts_next_words(passes):
        for id in open_:
            yield UNREAD[id].seen(log.untried[id], "", [defined_at(passes.borrowed.module)])


def _predicts_next_words(passes: Passes) -> bool:
    case = passes.case(passes.whole.sizes.length)
    with contextlib.suppress(*REFUSALS):
        is_per_word = passes.full(case).shape[1:] == (case.sizes.length, passes.whole.widths["x"])
        return "x" in passes.whole.tokens and is_per_word and passes.extends(case, 2)
    return False

"""Find a module's cache, generation loop and loss, and hold each to its own full pass."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...calling.convention import Convention, Filler
from ...calling.hints import Hints
from ...core.causes import Cause, Finding
from ...core.clause import NotRun
from ...core.evidence import Evidence
from ...core.needs import Need
from ...core.usage import Rule, Trial, Usage
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS, defined_at, describe
from . import cache_trials, loop_trials, loss_laws, names, sampling
from .beams import beams
from .cache_search import at_a_batch_that_works, find_cache, has_cache
from .generation import COUNT, Generation, tokens
from .greedy import greedy, greedy_without_cache
from .loop import Layout, Option
from .loop_causes import RUNAWAY
from .loop_reading import Runaway, find_generation
from .loop_search import loops_of
from .loss import Loss, find_loss
from .loss_ignoring import ignored_trial
from .loss_trials import loss_trial, sample
from .passes import NotOffered, Passes
from .prepare import FullPass, Inner, block_masks
from .prepare import prepared as prepared
from .script import CutOff, Scripted

Result = TypeVar("Result")


def _unread(part: str, name: str) -> Cause:
    does = f"Its {name} was tried and not understood: {{no call that was tried gave a known result}}."
    fix = f"Test it yourself, and pass `allow=['unchecked.{part}']` to gate on the rest."
    return Cause(f"unchecked.{part}", does, f"A pass should cover the {name}.", fix, "note", blocks=True)


CACHE, LOOP, LOSS = _unread("cache", "cache"), _unread("generation", "generation loop"), _unread("loss", "loss")
UNREAD = {Rule.TOKEN_BY_TOKEN: CACHE, Rule.GREEDY: LOOP, Rule.LOSS: LOSS}


@dataclass
class Log:
    offers: set[Need] = field(default_factory=set)
    trials: list[tuple[Rule, Trial]] = field(default_factory=list)
    untried: dict[Rule, str] = field(default_factory=dict)
    defaults: list[str] = field(default_factory=list)  # what was left alone, such as arguments of loops
    lacking: dict[Rule, str] = field(default_factory=dict)
    samples: dict[str, Callable[[], Tensor]] = field(default_factory=dict)

    def attempt(self, rule: Rule, step: Callable[..., Result], *args: Any) -> Result | None:
        """A call that the module refuses was a guess, so it is no fault."""
        try:
            return step(*args)
        except NotOffered as reason:
            self.lacking.setdefault(rule, str(reason))
        except NotRun as reason:
            self.untried.setdefault(rule, str(reason))
        except CutOff:
            self.untried.setdefault(rule, "it did not stop, and was cut off")
        except Runaway:
            raise
        except REFUSALS as error:
            self.untried.setdefault(rule, f"it raises {describe(error)}")
        return None

    def run(self, rule: Rule, trial: Callable[..., Trial], *args: Any) -> bool:
        """Whether the rule was tried, and holds."""
        if result := self.attempt(rule, trial, *args):
            self.trials.append((rule, result))
        return bool(result and not result.fault)


def examine_usage(
    borrowed: Borrowed, convention: Convention, hints: Hints, may_recur: bool = False
) -> tuple[Usage, Evidence]:
    if convention.is_recorded:  # its cache is its model's matter
        return Usage(), Evidence()
    passes, log = replace(passes_of(borrowed, convention, hints), may_recur=may_recur), Log()
    if has_cache(passes):
        _examine_cache(passes, log)
    for name, function in loops_of(passes, hints).items():
        _examine_loop(_from_a_prompt(passes), name, function, log)
    if loss := find_loss(passes):
        _examine_loss(loss, hints, log)
    borrowed.reset()
    trials = [trial for _, trial in log.trials]
    worst = dict(sorted(log.trials, key=lambda entry: bool(entry[1].fault)))  # several loops share a rule
    evidence = Evidence(
        findings=(*(trial.fault for trial in trials if trial.fault), *_not_understood(passes, log)),
        phrases=tuple(dict.fromkeys(trial.phrase for trial in trials if trial.phrase)),
        not_exercised=(*(f"{rule.value} ({reason})" for rule, reason in log.untried.items()), *log.defaults),
        exercised=tuple(dict.fromkeys(name for trial in trials for name in trial.passed)),
    )
    return Usage(frozenset(log.offers), worst, log.lacking | log.untried, log.samples), evidence


def _not_understood(passes: Passes, log: Log) -> Iterator[Finding]:
    """An encoder may take the arguments of a cache or a loss that serve only its decoding sibling."""
    tried = {rule for rule, _ in log.trials}
    open_ = [rule for rule in UNREAD if rule in log.untried and rule not in tried]
    if open_ and _predicts_next_words(passes):
        for rule in open_:
            yield UNREAD[rule].seen(log.untried[rule], "", [defined_at(passes.borrowed.module)])


def _predicts_next_words(passes: Passes) -> bool:
    case = passes.case(passes.whole.sizes.length)
    with contextlib.suppress(*REFUSALS):
        is_per_word = passes.full(case).shape[1:] == (case.sizes.length, passes.whole.widths["x"])
        return "x" in passes.whole.tokens and is_per_word and passes.extends(case, 2)
    return False


def fingerprint(usage: Usage) -> dict[str, Tensor]:
    """The cached outputs, greedy tokens and loss on fixed inputs, under the weights that the module holds now."""
    return {name: sample() for name, sample in usage.samples.items()}


def passes_of(borrowed: Borrowed, convention: Convention, hints: Hints) -> Passes:
    if "value" in convention.widths:  # a cache serves self-attention
        convention = convention.renamed({"memory": "x", "value": "x"})
    if not isinstance(hints.call, FullPass | Inner):
        return Passes(borrowed, convention, convention)
    parameters = names.named_parameters(borrowed.module.forward)
    direct = replace(convention, function=borrowed.module, parameters=parameters)
    if isinstance(hints.call, Inner):
        inner = replace(convention, function=hints.call.network)
        return Passes(borrowed, convention, inner, replace(direct, arguments={next(iter(parameters)): "x"}))
    direct = direct.given({name: Filler(make) for name, make in block_masks(borrowed.module).items()})
    return Passes(borrowed, convention, direct, singly=hints.call.singly)


def _from_a_prompt(passes: Passes) -> Passes:
    """A decoder that may be given a source of vectors generates without one."""
    whole = passes.whole
    sources = [name for name, stream in whole.streams.items() if stream == "memory"]
    if not sources or "memory" in whole.tokens or any(map(whole.is_required, sources)):
        return passes
    return replace(passes, whole=whole.without("memory"), direct=passes.direct.without("memory"), left_source=True)


def _examine_cache(passes: Passes, log: Log) -> None:
    log.offers.add(Need.CACHE)
    found = Log().attempt(Rule.TOKEN_BY_TOKEN, find_cache, passes)
    if not found or found.doubt:
        batch, passes = passes.batch, at_a_batch_that_works(passes)
        log.defaults += ["the cache on a batch (it could be called on one row only)"] * (passes.batch < batch)
        found = log.attempt(Rule.TOKEN_BY_TOKEN, find_cache, passes)
    if found:
        for rule, trial in cache_trials.TRIALS.items():
            if passes.singly and rule not in (Rule.TOKEN_BY_TOKEN, Rule.SECOND_PROMPT):
                log.lacking[rule] = "it has no full pass to compare with"
                continue
            log.run(rule, trial, passes, found)
            if any(trial.fault for _, trial in log.trials):  # it would spoil the other trials, under other names
                log.lacking |= dict.fromkeys(cache_trials.TRIALS, "the cache has failed another clause")
                return
        if Rule.TOKEN_BY_TOKEN not in log.untried:
            log.samples["cache"] = partial(cache_trials.cached_outputs, passes, found.protocol)


def _examine_loop(passes: Passes, name: str, function: Callable[..., Any], log: Log) -> None:
    log.offers.add(Need.GENERATION)
    try:
        generation = log.attempt(Rule.GREEDY, find_generation, passes, name, function)
    except Runaway as runaway:
        log.run(Rule.LIMIT, _runaway, runaway)
        return
    if not generation:
        return
    is_greedy = log.run(Rule.GREEDY, greedy, generation)
    if unknown := generation.loop.unknown:
        log.defaults.append(f"{', '.join(f'`{each}`' for each in unknown)} of {name}()")
    if is_greedy and Option.CACHE in generation.loop.options:
        log.run(Rule.GREEDY, greedy_without_cache, generation)
    if is_greedy:
        log.samples[name] = partial(_greedy_tokens, generation)
        for rule, trial in {**loop_trials.TRIALS, Rule.BEAMS: beams}.items():
            log.run(rule, _with_any_batch, trial, generation)
    plain = log.attempt(Rule.SAMPLING, sampling.plain_draw, generation) if generation.loop.samples else None
    if plain and log.run(Rule.SAMPLING, sampling.softmax, plain, generation.loop.given):
        for rule, variation in sampling.TRIALS.items():
            log.run(rule, _with_any_draw, variation, plain)


def _with_any_batch(trial: Callable[[Generation], Trial], generation: Generation) -> Trial:
    """Many loops take a batch until an option is set."""
    try:
        return trial(generation)
    except RuntimeError:
        if generation.loop.layout is not Layout.BATCH:
            raise
        return trial(generation.row_by_row())


def _with_any_draw(trial: Callable[[sampling.Drawn], Trial], plain: sampling.Drawn) -> Trial:
    return _with_any_batch(lambda each: trial(plain.of(each)), plain.generation)


def _runaway(runaway: Runaway) -> Trial:
    generation = runaway.generation
    name = generation.loop.options.get(Option.LIMIT)
    if not name:
        raise NotRun(f"it takes no limit, and was cut off after {runaway.passes} passes")
    fault = generation.fault(RUNAWAY, f"`{name}` was below 10, and no end token came.", str(runaway.passes))
    return Trial(torch.tensor([runaway.passes]), torch.tensor([COUNT]), fault)


def _greedy_tokens(generation: Generation) -> Tensor:
    generation.passes.borrowed.reset()
    with Scripted(generation.head, None):
        rows = generation.loop(generation.case(), COUNT)
    return tokens(rows, [[0] * COUNT]).actual


def _examine_loss(loss: Loss, hints: Hints, log: Log) -> None:
    log.offers.add(Need.LOSS)
    if result := log.attempt(Rule.LOSS, loss_trial, loss):
        trial, reading = result
        log.trials.append((Rule.LOSS, trial))
        case, draws = sample(loss, reading.scores.shape[-1])
        log.samples["loss"] = partial(loss, case, draws[0])
        if not trial.fault:
            log.run(Rule.IGNORED, ignored_trial, loss, reading, hints)
            log.run(Rule.MANY_LABELS, loss_laws.many_labels, loss, reading)
            log.run(Rule.LOSS_MASK, loss_laws.masked, loss, reading)
            log.run(Rule.LOSS_GRADIENT, loss_laws.gradient, loss, reading)

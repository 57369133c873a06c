"""`compare`: is a port the same function as its original, and does it hold the original's weights?"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..core.causes import Place
from ..core.compare import COARSE
from ..tracing.exclusive import exclusive
from . import roles, rows
from .buffers import same
from .comparison import Comparison, outcome_of
from .differences import as_difference, gone, in_traits, new_faults
from .lengths import said_of, switches_of, unreached
from .loading import wrong_weights
from .pair import Pair, given, on_a_pair
from .repeats import at_full_depth
from .result import CONVENTION, DIFFERS, NOT_CHECKED, SAME, UNCHECKED, Difference, Result, Row, Unusable
from .side import Target
from .traits import COVERED, SIDE_BY_SIDE
from .trials import LONGEST
from .vocabulary import further_words

Hinted = Mapping[str, Any] | None


def compare(
    original: Target,
    port: Target,
    *,
    loaded: bool = False,
    longest: int | None = None,
    original_hints: Hinted = None,
    port_hints: Hinted = None,
) -> Result:
    """Whether two modules compute the same from the same weights, with every difference that has a name.

    With `loaded`, also whether the port holds the original's weights now. The result is true if all is the same; its
    `verdict` is "same", "differs" or "unchecked". Both modules come back as they were. The hints are those of `check`.
    `longest` sets the positions of the longest call.
    """
    try:
        both = given(original, {**(original_hints or {}), "longest": longest}, loaded), given(port, port_hints, loaded)
        with exclusive():
            return on_a_pair(partial(_within_reach, _loading if loaded else _in_function), *both, real=loaded)
    except Unusable as error:
        return Result("They could not be compared", [(NOT_CHECKED, str(error))], UNCHECKED)


def _within_reach(job: Callable[[Pair], Result], pair: Pair) -> Result:
    """Two modules are not the same until a call has passed each length at which one says that it changes."""
    result, snapshot, side = job(pair), pair.comparison.snapshot, pair.comparison.side
    beyond = unreached(side, snapshot.facts.switches | switches_of([side.borrowed.module]), snapshot.longest)
    if not beyond or snapshot.facts.longest or pair.scope.longest < math.inf:
        return result
    rows = [said_of(beyond, snapshot.longest, "Compare"), *result.rows]
    if not result:
        return replace(result, rows=[*rows[1:], rows[0]])
    return replace(result, title=f"{side.name} is unchecked on long inputs", rows=rows, verdict=UNCHECKED)


def judged(pair: Pair, more: list[Difference], claim: str = "computes the same as") -> Result:
    """`more` holds differences that are not the comparison's own."""
    comparison = pair.comparison
    side, facts, fit = comparison.side, comparison.snapshot.facts, comparison.fit
    is_sure = side.is_read and facts.is_read if fit.by_role else not fit.misfits
    named = list(_in_code(pair, is_sure))
    differences = [*named, *(_unnamed(comparison) if is_sure and not named else ()), *more]
    said, topics = [each.row() for each in differences], [each.topic for each in differences]
    if differences or (is_sure and comparison.failed):
        verdict, title = DIFFERS, f"{side.name} differs from {facts.name}"
    elif comparison.agrees:
        verdict, title = SAME, f"{side.name} {claim} {facts.name}"
    else:
        verdict, title = UNCHECKED, f"{side.name} could not be compared with {facts.name}"
    said += rows.outputs(comparison, "Outputs") if is_sure or comparison.agrees else _why_not(comparison)
    stored = [(CONVENTION, text) for topic, text in rows.storing(comparison).items() if topic not in topics]
    said += [*pair.notes, *stored, *rows.notes(comparison)]
    return Result(title, said, verdict, differences, rows.steps(comparison, differences))


def _in_code(pair: Pair, is_sure: bool) -> Iterator[Difference]:
    comparison = pair.comparison
    side, facts = comparison.side, comparison.snapshot.facts
    moved = "encoder norm after the last layer" if pair.scope.common.late_norm else None
    yield from (each for each in in_traits(facts, side, "the original", pair.rounding) if each.topic != moved)
    # What one of them does with a mask that the other does not take is no difference between them.
    masks_matter = comparison.failed or comparison.lost
    formulas = {each.id for each in side.reading.findings}
    both_parallel = SIDE_BY_SIDE & formulas and SIDE_BY_SIDE & facts.findings.keys()
    covered = COVERED | (SIDE_BY_SIDE if both_parallel else set())
    for fault in new_faults(facts, side):
        if fault.id not in covered and (fault.id in formulas or masks_matter):
            yield as_difference(fault)
    for id, summary in gone(facts, side).items():
        if id in facts.faults and id not in covered and is_sure and comparison.failed:
            yield Difference(id, f"Only the original has {id}: {summary}")
    yield from [*comparison.fit.misfits, *rows.merged(comparison)] if is_sure else ()


def _unnamed(comparison: Comparison) -> Iterator[Difference]:
    """Where to look, when the outputs differ and no trait does."""
    failed, findings = comparison.failed, comparison.side.analysis.findings
    if failed and comparison.snapshot.facts.is_read and (unread := [each for each in findings if each.cause.blocks]):
        summary = "This stage follows no known formula, though the original's does."
        yield replace(as_difference(unread[0]), summary=summary if unread[0].stages else unread[0].summary)
    elif failed and all(each.trial.name == LONGEST and not each.raised for each in failed):
        yield Difference(
            "length", "They differ on long inputs only. Look for what changes with the length or position."
        )
    elif failed and all(each.trial.training for each in failed):
        yield Difference("training", "They differ in training mode only, and not by their dropout.")


def _in_storing(pair: Pair) -> Iterator[Difference]:
    """What `transfer` can bridge is a convention, unless `load_state_dict` would get it wrong without a word."""
    comparison, side = pair.comparison, pair.comparison.side
    if pair.original.state and comparison.agrees and _differs_by_name(pair):
        said = "`load_state_dict` takes the original's weights, and it then computes something else. Use `transfer`."
        for topic, change in rows.storing(comparison).items() or [("storing", "")]:
            parts = [part for part in side.reading.parts if topic in part.found.conventions]
            place = parts[0].cut.nodes[-1].place if parts else Place()
            yield Difference(topic, f"{change} {said}".strip(), [], [p.path for p in parts], place.file, place.line)
    if pair.scope.common.headless:
        has_head = any(map(roles.is_head, side.roles or ()))
        yield Difference("head", f"It has {'a head; the original has none' if has_head else 'no head'}.")


def _differs_by_name(pair: Pair) -> bool:
    comparison = pair.comparison
    for name, weight in comparison.side.weights.items():
        weight.data.copy_(pair.original.state.get(name, weight.data))
    outcome = outcome_of(comparison.side, *comparison.snapshot.trials[0], comparison.fit, COARSE + pair.rounding)
    return bool(outcome and outcome.differs)


def _in_function(pair: Pair) -> Result:
    result = judged(pair, list(_in_storing(pair)))
    if result and rows.storing(pair.comparison):
        result.rows.append(("Loading", "A plain copy of the weights would be wrong. Use `transfer` or `--loaded`."))
    return result


def _loading(pair: Pair) -> Result:
    comparison = pair.comparison
    coarsest = max((torch.finfo(comparison.side.own[p].dtype).eps for p in roles.held(comparison.fit.slots)), default=0)
    wrong = (
        []
        if comparison.fit.misfits
        else wrong_weights(at_full_depth(comparison, pair.repeats), comparison, COARSE + 4 * coarsest)
    )
    if comparison.fit.by_role and not (
        comparison.agrees or comparison.side.is_read and comparison.snapshot.facts.is_read
    ):
        wrong = []  # the roles are a guess
    theirs, ours = pair.original.buffers.real, pair.buffers.real
    stale = [own for own, name in pair.lent.items() if not same(ours[own], theirs[name])]
    stale = [name for name in stale if ours[name].is_floating_point()]  # a count of batches changes no output
    wrong += [Difference("buffers", "Its buffers do not hold the original's values.", names=stale)] if stale else []
    if comparison.agrees and not wrong:
        comparison.side.restore()
        wrong += [*pair.scope.common.cut, *further_words(comparison)]
    result = judged(pair, wrong, "has the weights and the function of")
    if wrong and wrong == result.differences and comparison.agrees:
        result.rows.insert(len(wrong), ("Code", "It is right. With the original's weights, which `transfer` gives it:"))
    result.rows.extend([(NOT_CHECKED, "The head, which only one of them has.")] * pair.scope.common.headless)
    return result


def _why_not(comparison: Comparison) -> Iterator[Row]:
    side, facts = comparison.side, comparison.snapshot.facts
    whose = "the port" if facts.is_read else "the original" if side.is_read else "either"
    blocks = [each.summary for each in side.analysis.findings if each.cause.blocks][:1]
    reason = f"Not every weight of {whose} has a known role, and their parameters' names or shapes differ."
    yield NOT_CHECKED, " ".join([f"The outputs. {reason}", *blocks])

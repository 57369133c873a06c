"""Why the layers leave their formula under some condition. They are read again there, and the readings compared."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...core.case import SITES, Case, blocked
from ...core.causes import OTHER_DESIGN, Finding, Place
from ...core.formula import Attention
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS, describe, place_of
from ...tracing.trace import traced
from ..crashes import is_deliberate
from ..leaks import READS_AHEAD, sees_the_future
from ..masks.causality import MISSING, NOT_CAUSAL
from ..masks.causes import IGNORED, WINDOW_LOST
from ..parts.attention.bias import DistanceBias
from ..parts.attention.mask import WINDOW, is_causal
from ..parts.attention.read import MISREAD, site_of
from ..parts.attention.relative import Relative
from ..parts.part import Deviation, Part
from ..wiring.ends import is_product
from ..wiring.reading import Reading, wiring_of
from ..wiring.wiring import Wiring
from .conditions import CONDITIONAL, Outcome, applied, departs

BY_DISTANCE = "distance.weight", "relative.weight"
BY_LENGTH = {"window", "positions"}  # what a long input may add to, or rescale


def read_again(borrowed: Borrowed, reading: Reading, outcome: Outcome) -> Wiring | None:
    """None where sizes coincide, so that axes cannot be told apart, or where other parts are found."""
    sizes = outcome.case.sizes
    if outcome.raised or sizes.length in (1, sizes.batch) or not reading.wiring:
        return None
    try:
        with applied(outcome.condition, borrowed):
            wiring = wiring_of(borrowed, reading.body(), outcome.case, fresh=False)
    except MISREAD:
        return None
    return wiring if [*wiring.roles.values()] == [*reading.wiring.roles.values()] else None


def explain(borrowed: Borrowed, reading: Reading, outcome: Outcome, again: Wiring | None) -> list[Finding]:
    """Empty if the second reading is as sound as the first, so that rounding or a rescaling made the difference."""
    name, error = outcome.condition.name, outcome.raised
    if error:
        raises = CONDITIONAL.seen(name, f"Observed: it raises {describe(error)}", [place_of(error)])
        return [] if is_deliberate(error) or not place_of(error).file else [raises]
    if again and reading.wiring:
        if found := [*_new_faults(reading, again, name), *_changed_masks(reading.wiring, again, outcome)]:
            return found
        changed = next((new for old, new in zip(reading.parts, again.parts, strict=True) if not _alike(old, new)), None)
        if changed is None and _same_sums(reading.wiring, again) and outcome.error < torch.inf:
            return []
        if changed and not changed.found.is_whole and any(each.severity == "variant" for each in reading.findings):
            return [OTHER_DESIGN.seen(f"a design of its own {name[0].lower()}{name[1:]}")]
        finding = departs(outcome, again.roles[changed] if changed else "")
    else:
        finding = departs(outcome)
    with applied(outcome.condition, borrowed):
        leaks = all(map(is_causal, reading.attentions)) and sees_the_future(
            borrowed, reading.body(), outcome.case.unmasked(), False
        )
    finding = READS_AHEAD.seen(f"{name}, an output", finding.evidence) if leaks else finding
    return [replace(finding, places=_new_line(borrowed, reading, outcome))]


def with_what_length_shows(reading: Reading, long: Wiring) -> Reading:
    """A window, and the far buckets of a bias, show on a long input only."""
    assert reading.wiring
    new = {old: _lengthened(old, new) for old, new in zip(reading.parts, long.parts, strict=True) if old.attends}
    return replace(reading, wiring=reading.wiring.with_parts(new))


def _lengthened(short: Part, long: Part) -> Part:
    if not (isinstance(short.form, Attention) and isinstance(long.form, Attention)):
        return short
    if is_causal(short) != is_causal(long) or len(long.found.faults) > len(short.found.faults):
        return short
    if "windows" in long.found.facts:  # they hold at one length only
        return short
    far = next((step for step in long.form.steps if isinstance(step, DistanceBias | Relative)), None)
    steps = tuple(far if far and type(step) is type(far) else step for step in short.form.steps)
    kept = [each for each in short.found.deviations if each.cause is not WINDOW]
    scoring = short.cut.nodes[next(n for n, node in enumerate(short.cut.nodes) if is_product(node)) :]
    windows = [replace(each, nodes=scoring) for each in long.found.deviations if each.cause is WINDOW]
    facts = {**short.found.facts, **{topic: each for topic, each in long.found.facts.items() if topic == "window"}}
    slots = {**short.slots, **{role: slot for role, slot in long.slots.items() if role in BY_DISTANCE and far}}
    found = replace(short.found, deviations=kept + windows, facts=facts, slots=slots)
    return replace(short, form=replace(short.form, built_in=long.form.built_in, steps=steps), found=found)


def _new_faults(reading: Reading, again: Wiring, condition: str) -> Iterator[Finding]:
    for finding in again.findings:
        if finding.severity == "fault" and finding.cause not in reading.faults:
            yield replace(finding, summary=f"{condition}: {finding.summary[0].lower()}{finding.summary[1:]}")


def _changed_masks(before: Wiring, again: Wiring, outcome: Outcome) -> Iterator[Finding]:
    name, observed = outcome.condition.name, "Observed on this attention's scores."
    for old, new in zip(before.attentions, again.attentions, strict=True):
        if not new.inside:
            continue
        if new.form and is_causal(old) and not is_causal(new):
            deviation = Deviation(
                MISSING, f"{name} self-attention is not causal and sees the future", evidence=observed
            )
        elif is_causal(new) and not is_causal(old) and outcome.condition.in_training:
            deviation = Deviation(NOT_CAUSAL, "The causal mask is applied in training mode only")
        elif new.form and _window(old, outcome) != _window(new, outcome):
            path = "only where a mask is passed" if "window" in new.found.facts else "only where no mask is passed"
            deviation = Deviation(
                WINDOW_LOST, path if outcome.case.padding else f"otherwise {name.lower()}", evidence=observed
            )
        elif _lets_through(new, outcome):
            deviation = Deviation(IGNORED, f"{name} a mask that is passed does not hold", evidence=observed)
        else:
            continue
        yield new.finding(deviation, again.roles[new])


def _window(part: Part, outcome: Outcome) -> int | None:
    """As far as an input of this length can show one."""
    reach = part.form.built_in if isinstance(part.form, Attention) else None
    size = reach and (reach.window or reach.chunk)
    return size if size and size < outcome.case.sizes.length else None


def _lets_through(part: Part, outcome: Outcome) -> bool:
    """What a padded query sees is no fault, nor what a query without keys sees."""
    assert part.inside
    case, site, hidden = outcome.case, site_of(part), part.inside.hiding.hidden
    given = case.bias(site).isneginf()
    if given.shape[2:] != hidden.shape[2:]:
        return False
    counted = ~given.all(-1, keepdim=True)
    if (padding := case.padding.get(SITES[site][0])) is not None:
        counted = counted & ~blocked(padding)[:, None, :, None]
    return bool((given & ~hidden & counted).any())


def _alike(old: Part, new: Part) -> bool:
    rescaled = old.found.facts.get("positions") != new.found.facts.get("positions")
    free = BY_LENGTH | ({"scale"} if rescaled else set())
    facts = [{topic: each for topic, each in part.found.facts.items() if topic not in free} for part in (old, new)]
    return (
        new.found.is_whole
        and facts[0] == facts[1]
        and ("positions" in old.found.facts) == ("positions" in new.found.facts)
    )


def _same_sums(one: Wiring, other: Wiring) -> bool:
    def sums(wiring: Wiring) -> list[list[float]]:
        return [[round(by, 6) for by in mix.values()] for mix in wiring.graph.mixes]

    return other.unreadable == one.unreadable and sums(one) == sums(other)


def _new_line(borrowed: Borrowed, reading: Reading, outcome: Outcome) -> list[Place]:
    """The first line that works on the input here, and not on an ordinary call."""
    try:
        usual = traced(
            borrowed, reading.body(), reading.trace.case.with_masks(_no_padding(reading.trace.case, outcome))
        )
        with applied(outcome.condition, borrowed):
            now = traced(borrowed, reading.body(), outcome.case, fresh=False)
    except REFUSALS:
        return []
    known = {(node.op, node.place) for node in usual.nodes}
    return [node.place for node in now.nodes if node.streams and (node.op, node.place) not in known][:1]


def _no_padding(case: Case, outcome: Outcome) -> dict[str, torch.Tensor]:
    """Masks that hide nothing, so that the lines which apply them count as ordinary."""
    return {stream: torch.zeros(case.inputs[stream].shape[:2], dtype=torch.bool) for stream in outcome.case.padding}

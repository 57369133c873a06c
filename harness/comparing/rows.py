"""A comparison in words."""

import math
from collections.abc import Iterator

from ..reports.data import Data
from ..reports.wording import count, some
from . import conventions, matching
from .comparison import Comparison
from .result import CHANGED, NOT_CHECKED, Difference, Row


def outputs(comparison: Comparison, label: str = CHANGED) -> Iterator[Row]:
    outcomes, failed = comparison.outcomes, comparison.failed
    calls = count(len(outcomes), "call")
    if failed:
        yield label, f"{len(failed)} of {calls} differ. With {failed[0].trial.name}, {failed[0].problem}"
    elif outcomes:
        error = max(each.error / each.trial.slack for each in outcomes)
        longest = max(each.trial.case.sizes.length for each in outcomes)
        calls += " with the example" if comparison.side.is_by_example else f" of up to {longest} positions"
        yield "Compared", f"{calls}, whose outputs agree to {max(error, 1e-16):.0e}."
    if comparison.first:
        yield "First in", comparison.first


def merged(comparison: Comparison) -> Iterator[Difference]:
    if names := [*dict.fromkeys(matching.name_in(comparison.snapshot, key) for key in comparison.merged)]:
        own = [*dict.fromkeys(comparison.side.names(comparison.fit.slots[key])[0] for key in comparison.merged)]
        yield Difference("shared weights", f"Weights that were separate are now shared: {some(names, 3)}.", names=own)


def notes(comparison: Comparison) -> Iterator[Row]:
    """What callers and checkpoints must do differently, and what was left out."""
    snapshot, side = comparison.snapshot, comparison.side
    before, now = snapshot.facts.calling, conventions.calling(side)
    ran = any(each.trial is snapshot.plain and not each.raised for each in comparison.outcomes)
    now |= conventions.returned(side, snapshot.plain) if ran else {"result": before["result"]}
    yield from conventions.changes(before, now)
    yield from [matching.NAMES_USED] * (not comparison.fit.by_role)
    if skipped := [trial.name for trial in comparison.skipped]:
        yield NOT_CHECKED, f"{count(len(skipped), 'call')} that it no longer takes: {some(skipped, 3)}."
    yield from snapshot.gaps


def storing(comparison: Comparison) -> dict[str, str]:
    """By topic, each way in which it lays out its weights otherwise."""
    before, now = comparison.snapshot.facts.storing, conventions.storing(comparison.side)
    changed = [topic for topic in before if now.get(topic, before[topic]) != before[topic]]
    return {topic: f"{topic.capitalize()}: {now[topic]}, where it was {before[topic]}." for topic in changed}


def steps(comparison: Comparison, differences: list[Difference]) -> list[Data]:
    """An error of None stands for a stage that no formula expresses."""
    wiring, found = comparison.side.reading.wiring, []
    for part in wiring.parts if wiring and comparison.steps else ():
        assert wiring
        role, error = wiring.roles[part], comparison.steps.get(wiring.roles[part], math.inf)
        where = {"stage": str(role), "side": role.side, "layer": role.layer, "step": role.part, "path": part.path}
        topics = [each.topic for each in differences if role in each.stages]
        found.append(where | {"error": error if math.isfinite(error) else None, "differences": topics})
    return found

"""Name what two modules do differently, from their traits and their faults."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..core.causes import Finding, Place
from .result import Difference
from .side import Side
from .snapshot import Facts
from .traits import Trait, traits_of

TOLERANCE = 1e-4  # frequencies that were measured on a float32 table are this far off


def in_traits(facts: Facts, side: Side, other: str, rounding: float) -> Iterator[Difference]:
    """One for each way to differ, with all the stages that do. `other` is what to call the side of the facts."""
    found: dict[tuple[str, str], list[tuple[str, Place]]] = defaultdict(list)
    for stage, traits in traits_of(side.reading).items():
        if stage not in facts.traits:
            continue
        theirs, ours = {each["topic"]: Trait(**each) for each in facts.traits[stage]}, {t.topic: t for t in traits}
        for topic in {**ours, **theirs}:
            if said := _contrast(topic, ours.get(topic), theirs.get(topic), other, TOLERANCE + 2 * rounding):
                place = ours[topic].place if topic in ours else traits[0].place if traits else Place()
                found[topic, said].append((stage, place))
    for (topic, said), seen in found.items():
        stages, place = [stage for stage, _ in seen], seen[0][1]
        names = [*dict.fromkeys(filter(None, map(side.stages.get, stages)))]
        yield Difference(topic, said, stages, names, place.file, place.line)


def _contrast(topic: str, ours: Trait | None, theirs: Trait | None, other: str, tolerance: float) -> str:
    both = [each for each in (ours, theirs) if each]
    if any(each.value is None or (each.always and len(both) == 1) for each in both):
        return ""
    gap = _gap(ours.value, theirs.value, tolerance) if ours and theirs else "it is missing"
    own, others = (each.words if each else f"no {topic}" for each in (ours, theirs))
    if gap and own == others:
        return f"It has {own}, as {other} has, but with {gap.rstrip(',')}."
    return gap and f"It has {own}; {other} has {others}."


def _gap(ours: Any, theirs: Any, tolerance: float) -> str:
    """The first entry that differs. Of two dicts, only the keys in both count."""
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() & theirs.keys():
        gaps = ((key, _gap(ours[key], theirs[key], tolerance)) for key in ours if key in theirs)
        return next((f"{gap} for {key}," for key, gap in gaps if gap), "")
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return next(filter(None, (_gap(*pair, tolerance) for pair in zip(ours, theirs, strict=True))), "")
    if float in (type(ours), type(theirs)) and all(isinstance(each, int | float) for each in (ours, theirs)):
        return "" if math.isclose(ours, theirs, rel_tol=tolerance) else f"{ours:.6g}, not {theirs:.6g},"
    return "" if ours == theirs else f"{ours}, not {theirs},"


def new_faults(facts: Facts, side: Side) -> list[Finding]:
    return [each for each in side.analysis.findings if each.severity == "fault" and each.id not in facts.findings]


def gone(facts: Facts, side: Side) -> dict[str, str]:
    """The other side's findings that this one lacks."""
    now = {each.id for each in side.analysis.findings}
    return {id: summary for id, summary in facts.findings.items() if id not in now}


def as_difference(finding: Finding) -> Difference:
    place = next((each for each in finding.places if each.file), Place())
    names = [*dict.fromkeys(each.path for each in finding.places if each.path)]
    stages = [*map(str, finding.stages)]
    return Difference(finding.id, f"{finding.id}: {finding.summary}", stages, names, place.file, place.line)

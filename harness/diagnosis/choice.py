"""Of the ways to call a module, choose the one under which it makes the most sense."""

from dataclasses import replace

from ..calling.calls import find_calls, makes_up_ids, runs
from ..calling.convention import BATCH_FIRST, SEQUENCE_FIRST, Convention
from ..calling.hints import Hints
from ..core.causes import OTHER_DESIGN
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS
from .reading import Reading
from .stages import Explainer


def best_reading(borrowed: Borrowed, hints: Hints) -> Reading:
    readings = []
    for conventions in find_calls(borrowed, hints):
        readings.append(last := _best_of(borrowed, _with_rivals(borrowed, conventions), hints))
        if last.is_unreadable and makes_up_ids(last.convention):
            continue  # they may be a second input, which runs at other sizes only
        # With neither attention nor positions to be seen, a small module may have run by broadcasting alone.
        if last.kind or last.wiring or len(borrowed.parameters) > 2:
            break
    known = [reading for reading in readings if reading.kind]
    return min(known, key=lambda reading: reading.is_unreadable, default=readings[0])


def _best_of(borrowed: Borrowed, conventions: list[Convention], hints: Hints) -> Reading:
    """Each round allows one more deviation in an attention. Among equals, the more usual call wins."""
    readings: dict[int, Reading] = {}
    for depth in range(3):
        for number, convention in enumerate(conventions):
            if number not in readings or _may_be_explained(readings[number]):
                readings[number] = _read(borrowed, convention, hints, depth)
                conventions[number] = readings[number].convention
                if not any(readings[number].score):
                    return readings[number]
        best = min(readings.values(), key=lambda reading: reading.score)
        if not _may_be_explained(best) and (depth or not best.faults or best is readings[0]):
            break
    return best


def _may_be_explained(reading: Reading) -> bool:
    """Whether an attention has no formula yet, and shows no sign of another design."""
    failed = [stage for stage in reading.stages if stage.attends and not stage.holds]
    return any(stage.findings[0].cause is not OTHER_DESIGN for stage in failed)


def _read(borrowed: Borrowed, convention: Convention, hints: Hints, depth: int) -> Reading:
    reading = Reading(borrowed, convention, Explainer(hints.heads, depth), hints)
    if renaming := reading.renaming():
        try:
            return Reading(borrowed, convention.renamed(renaming), reading.explainer, hints)
        except REFUSALS:
            return reading
    return reading


def _with_rivals(borrowed: Borrowed, conventions: list[Convention]) -> list[Convention]:
    first, stated = conventions[0], getattr(borrowed.module, "batch_first", None)
    if isinstance(stated, bool):
        return [each for each in conventions if (each.layout == BATCH_FIRST) == stated] or conventions
    if first.tokens and first.layout == SEQUENCE_FIRST:  # batch-first ids in a sequence-first stack need equal lengths
        rival = replace(first, layout=BATCH_FIRST, sizes=replace(first.sizes, memory_length=first.sizes.length))
        if runs(rival, rival.case()):
            return [rival, *conventions]
    return conventions

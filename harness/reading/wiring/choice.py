"""Of the ways to call a module, choose the one under which it makes the most sense."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from ...calling.calls import find_calls, makes_up_ids, runs
from ...calling.convention import BATCH_FIRST, SEQUENCE_FIRST, Convention
from ...calling.hints import Hints
from ...calling.rows import keeps_rows_apart
from ...core.causes import UNEXPLAINED
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS
from ..parts.attention.heads import AXIS
from ..parts.attention.mask import INVERTED
from ..parts.part import Sort
from .causes import WRONG_INPUT
from .reading import Reading, read


def best_reading(borrowed: Borrowed, hints: Hints) -> Reading:
    readings = []
    for conventions in find_calls(borrowed, hints):
        readings.append(last := _best_of(borrowed, _with_rivals(borrowed, conventions), hints))
        if not last.is_whole and makes_up_ids(last.convention):
            continue  # they may be a second input, which runs at other sizes only
        # With neither attention nor positions to be seen, a small module may have run by broadcasting alone.
        if last.kind or last.wiring or len(borrowed.parameters) > 2:
            break
    known = [reading for reading in readings if reading.kind]
    return min(known, key=lambda reading: not reading.is_whole, default=readings[0])


def _best_of(borrowed: Borrowed, conventions: list[Convention], hints: Hints) -> Reading:
    """Among equals, the more usual call wins."""
    readings = []
    for convention in conventions:
        readings.append(_read(borrowed, convention, hints))
        if not any(_doubts(readings[-1], hints)):
            return readings[-1]
    if not all(
        reading.is_whole for reading in readings
    ):  # under a wrong layout, an unknown design may look like a fault
        apart = [each for each in readings if keeps_rows_apart(borrowed, each.convention, each.convention.case())]
        readings = apart or readings
    best = min(readings, key=lambda reading: _doubts(reading, hints))
    for plainer in _without_optional_inputs(best.convention) if not best.is_whole or WRONG_INPUT in best.faults else ():
        with contextlib.suppress(*REFUSALS):
            best = min(best, _read(borrowed, plainer, hints), key=lambda reading: _doubts(reading, hints))
    return best


def _doubts(reading: Reading, hints: Hints) -> tuple[int, ...]:
    """Lower makes more sense."""
    faults = reading.faults
    return (
        reading.wiring is None and not reading.kind,
        sum(finding.cause.blocks for finding in reading.findings),
        UNEXPLAINED in faults,
        INVERTED in faults,
        len(faults),
        AXIS in faults,  # that is what the wrong layout looks like
        hints.kind not in (None, reading.kind),
        not reading.call_is_known,
    )


def _read(borrowed: Borrowed, convention: Convention, hints: Hints) -> Reading:
    reading = read(borrowed, convention, hints)
    if renaming := _renaming(reading):
        with contextlib.suppress(*REFUSALS):
            return read(borrowed, convention.renamed(renaming), hints)
    return reading


def _renaming(reading: Reading) -> dict[str, str]:
    """Which input is the query, the key and the value shows only once the parts are known."""
    attentions, streams = reading.attentions, list(reading.convention.widths)
    feed_forwards = sum(part.sort is Sort.FF for part in reading.parts)
    if len(streams) == 1 or reading.convention.tokens or not attentions:
        return {}
    if feed_forwards == len(attentions) and all(len(part.cut.nodes[-1].streams) > 1 for part in attentions):
        return dict.fromkeys(streams, "x")
    if feed_forwards:
        return {"value": "memory"} if "value" in streams else {}
    taken = [stream for node, _ in attentions[0].sources for stream in node.streams]
    return dict(zip(taken, streams, strict=True)) if sorted(taken) == sorted(streams) and taken != streams else {}


def _without_optional_inputs(convention: Convention) -> Iterator[Convention]:
    """An optional tensor that is not understood stays at its default."""
    for stream in ("value", "memory"):
        names = [name for name, own in convention.streams.items() if own == stream]
        if any(map(convention.is_required, names)):
            return
        if names:
            convention = convention.without(stream)
            yield convention


def _with_rivals(borrowed: Borrowed, conventions: list[Convention]) -> list[Convention]:
    first, stated = conventions[0], getattr(borrowed.module, "batch_first", None)
    if isinstance(stated, bool):
        return [each for each in conventions if (each.layout == BATCH_FIRST) == stated] or conventions
    if first.tokens and first.layout == SEQUENCE_FIRST:  # batch-first ids in a sequence-first stack need equal lengths
        rival = replace(
            first, layout=BATCH_FIRST, returns="", sizes=replace(first.sizes, memory_length=first.sizes.length)
        )
        if runs(rival, rival.case()):
            return [rival, *conventions]
    return conventions

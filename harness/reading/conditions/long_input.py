"""Hold the layers to their formula on the longest input that they take. A window shows only there."""

from dataclasses import replace

import torch

from ...calling.calls import runs_at
from ...calling.convention import UNBATCHED
from ...core.case import Case, Condition, Sizes
from ...core.causes import Finding
from ...core.compare import tolerance_for
from ...tracing.borrow import Borrowed
from ..masks.read import Masks
from ..sizes import LONGEST, lengths_to_try
from ..subject import layers_subject
from ..wiring.reading import Reading
from .conditions import Outcome, seen_under, try_under
from .departures import explain, read_again, with_what_length_shows
from .layers import formula_of


def on_long_input(
    borrowed: Borrowed, reading: Reading, masks: Masks, any_length: bool, also_masked: bool, most: int = LONGEST
) -> tuple[Reading, Condition, list[Finding]]:
    """The reading with what that input shows, the input's condition, and any fault."""
    subject, formula = layers_subject(borrowed, reading, masks), formula_of(reading)
    for long in (each for each in _candidates(borrowed, reading, any_length) if each.sizes.memory_length <= most):
        if formula is None:
            if runs_at(borrowed, reading.convention, long.sizes):
                return reading, long, []
            continue
        outcome = try_under(borrowed, subject, formula, long, subject.case(2, long.sizes, masked=False))
        if outcome.raised:
            continue
        reading, findings = _explained(borrowed, reading, outcome, learn=True)
        if also_masked and masks.heard and subject.padded and not findings:
            case = _with_last_padded(outcome.case, subject.padded)
            outcome = try_under(borrowed, subject, formula_of(reading) or formula, long, case)
            reading, findings = _explained(borrowed, reading, outcome, learn=False)
        return reading, long, seen_under(long, findings)
    return reading, Condition("", reading.convention.sizes), []


def _candidates(borrowed: Borrowed, reading: Reading, any_length: bool) -> list[Condition]:
    """Longest first. A model whose target has one length may still take a long source."""
    convention, sizes = reading.convention, reading.convention.sizes
    if not (any_length or ("memory" in convention.widths and not convention.shapes)):
        return []
    one_row = convention.layout != UNBATCHED and runs_at(borrowed, convention, replace(sizes, batch=1))
    batch = 1 if one_row else sizes.batch
    return [
        Condition(f"At length {length}", Sizes(batch, length if any_length else sizes.length, length))
        for length in lengths_to_try(borrowed, sizes.memory_length)
    ]


def _with_last_padded(case: Case, streams: tuple[str, ...]) -> Case:
    padding = {stream: torch.zeros(case.inputs[stream].shape[:2], dtype=torch.bool) for stream in streams}
    for mask in padding.values():
        mask[:, -1] = True
    return case.with_masks(padding)


def _explained(borrowed: Borrowed, reading: Reading, outcome: Outcome, learn: bool) -> tuple[Reading, list[Finding]]:
    if outcome.error <= tolerance_for(reading.error) or outcome.is_random:
        return reading, []
    again = read_again(borrowed, reading, outcome)
    reading = with_what_length_shows(reading, again) if again and learn else reading
    return reading, explain(borrowed, reading, outcome, again)

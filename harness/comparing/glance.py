"""As much of the analysis as a comparison of two live modules needs: the reading and the masks, and no probes."""

from dataclasses import replace

import torch

from ..analysis import Analysis
from ..calling.calls import runs_at
from ..calling.halves import with_halves_joined
from ..calling.hints import Hints, stated_pad_ids
from ..core.case import Sizes
from ..core.causes import one_per_cause
from ..core.compare import difference
from ..laws.behaviour import dropout_in_eval
from ..laws.depth import confirm_depth
from ..laws.usage.prepare import prepared
from ..reading.conditions.departures import with_what_length_shows
from ..reading.masks.read import read_masks
from ..reading.observations import is_worth_probing
from ..reading.parameters import shared
from ..reading.parts.attention.read import MISREAD
from ..reading.sizes import lengths_to_try
from ..reading.subject import widened
from ..reading.wiring.choice import best_reading
from ..reading.wiring.formula import design_of, slots_of
from ..reading.wiring.reading import Reading, wiring_of
from ..tracing.borrow import Borrowed

ROUNDING = 1e-4  # what float32 frequencies may do to a long call


def glance(borrowed: Borrowed, hints: Hints, far: int = 0) -> Analysis:
    """Windows and far buckets are read too, on an input of up to `far` positions."""
    borrowed.randomise(0)
    hints = prepared(borrowed, with_halves_joined(borrowed.module, hints))
    reading = best_reading(borrowed, hints)
    if not is_worth_probing(reading):
        confirm_depth(borrowed, reading.convention, [])
        return Analysis(borrowed, hints, reading, tuple(reading.findings))
    masks = read_masks(borrowed, reading, stated_pad_ids(borrowed.module, hints), hints.heads)
    confirm_depth(borrowed, masks.convention, lengths_to_try(borrowed, 0))
    reading = _lengthened(borrowed, replace(reading, convention=masks.convention), far)
    seen = [*dropout_in_eval(reading.whole), *(shared(reading.wiring) if reading.wiring else ())]
    return Analysis(borrowed, hints, reading, tuple(one_per_cause([*reading.findings, *masks.findings, *seen])), masks)


def _lengthened(borrowed: Borrowed, reading: Reading, far: int) -> Reading:
    wiring = reading.wiring
    sizes = (Sizes(1, n, n) for n in lengths_to_try(borrowed, reading.convention.sizes.memory_length) if n <= far)
    if wiring is None or not (long := next((s for s in sizes if runs_at(borrowed, reading.convention, s)), None)):
        return reading
    case, design = reading.body_case(long), design_of(wiring, {cause.id for cause in reading.faults})
    weights = {role: slot.read() for role, slot in slots_of(wiring).items()}
    try:
        with torch.no_grad():
            if design and difference(widened(reading.body())(case), design(weights, case)) < ROUNDING:
                return reading
            again = wiring_of(borrowed, reading.body(), case)
    except MISREAD:
        return reading
    return with_what_length_shows(reading, again) if [*again.roles.values()] == [*wiring.roles.values()] else reading

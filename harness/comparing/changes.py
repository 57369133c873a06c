"""What a refactor must keep beyond the outputs: masks and inputs, training, tying, and cache, generation and loss."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..calling.calls import runs
from ..calling.channel import ADDITIVE, BLOCKED
from ..core.compare import COARSE, difference
from ..core.needs import Need
from ..reports.wording import some
from ..tracing.ops import REFUSALS
from . import calls, matching, roles, rows
from .comparison import Comparison
from .differences import gone
from .dropout import expected_drops
from .result import CHANGED, CONVENTION, NOT_CHECKED, Row
from .side import Side
from .snapshot import frozen_in
from .trials import INPUTS, Trial, spread

CARRY = "Carry checkpoints over with `transfer`, not `load_state_dict`."
# Faults whose mending changes what no recorded call can show.
UNSEEN = "dropout.", "call.state-kept", "call.changes-its-input", "parameters.unregistered"
OFFERS = {"cache": Need.CACHE, "loss": Need.LOSS}  # any other sample is of a generation loop


def changes(comparison: Comparison) -> Iterator[Row]:
    for find in _losses, _misread, _frozen, _tying, _mended, _dropout, _usage, _moved:
        yield from find(comparison)


def drops(side: Side, trial: Trial) -> float | None:
    return expected_drops(side.borrowed, lambda: calls.call(side, trial, trial.copy()))


def usage(side: Side) -> dict[str, Tensor]:
    """Generation loops are numbered, so that they may be renamed."""
    try:
        found = side.analysis.usage.fingerprint()
    except REFUSALS:
        return {}
    loops = [name for name in found if name not in OFFERS]
    return {
        f"generation loop {loops.index(name) + 1}" if name in loops else name: found[name].detach() for name in found
    }


def _losses(comparison: Comparison) -> Iterator[Row]:
    """An input whose argument is gone is a new convention. One that is still accepted, and ignored, is a change."""
    facts, arguments = comparison.snapshot.facts, comparison.side.convention.parameters
    inputs = [what for what in comparison.lost if what in INPUTS.values()]
    removed = len(arguments) <= len(facts.arguments) - len(inputs)
    for what in comparison.lost:
        if what not in inputs:
            yield CHANGED, f"It no longer obeys the {what}."
        elif not removed or any(f"`{name}`" in facts.calling[what] for name in arguments):
            yield CHANGED, f"It no longer reads the {what}."


def _misread(comparison: Comparison) -> Iterator[Row]:
    """Going over to additive masks is a new convention, unless a caller's boolean one is silently added as 0 and 1."""
    convention = comparison.side.convention
    cases = [spread(each.trial.copy(), convention.widths) for each in comparison.outcomes if not each.trial.layers]
    for name in comparison.snapshot.facts.booleans:
        if (channel := convention.channels.get(name)) and channel.code == ADDITIVE:
            as_before = convention.given({name: replace(channel, code=BLOCKED)})
            if any(runs(as_before, case) for case in cases if channel.is_needed(case)):
                yield CHANGED, f"`{name}` still accepts a boolean mask, but obeys only an additive one."


def _frozen(comparison: Comparison) -> Iterator[Row]:
    side, slots = comparison.side, comparison.fit.slots
    if flipped := {*comparison.snapshot.facts.frozen} ^ {*frozen_in(slots, side)}:
        names = sorted({side.names(slots[key])[0] for key in flipped})
        yield CHANGED, f"Frozen before or now, but not both: {some(names, 3)}."


def _tying(comparison: Comparison) -> Iterator[Row]:
    snapshot, side, slots = comparison.snapshot, comparison.side, comparison.fit.slots
    tables = {matching.name_in(snapshot, key): key for key in slots if roles.is_table(key)}
    for key in filter(roles.is_head, slots if comparison.fit.by_role else ()):
        table = tables.get(matching.name_in(snapshot, key))
        if table and slots[key].start != slots[table].start:
            head, embedding = (side.names(slots[each])[0] for each in (key, table))
            yield CHANGED, f"Weight tying is lost: `{head}` and `{embedding}` were one parameter, and now train apart."


def _mended(comparison: Comparison) -> Iterator[Row]:
    facts = comparison.snapshot.facts
    if mended := [id for id in gone(facts, comparison.side) if id in facts.faults and id.startswith(UNSEEN)]:
        yield CHANGED, f"What it does in training or between calls: {', '.join(mended)}."


def _dropout(comparison: Comparison) -> Iterator[Row]:
    plain, before = comparison.snapshot.plain, comparison.snapshot.facts.drops
    now = drops(comparison.side, plain) if any(each.trial is plain for each in comparison.outcomes) else None
    if before is None or now is None:
        yield NOT_CHECKED, "The amount of dropout in training, which could not be counted."
    elif not math.isclose(before, now, rel_tol=1e-6):
        yield CHANGED, f"In training, dropout takes {now:.6g} entries of a call on average. It took {before:.6g}."


def _usage(comparison: Comparison) -> Iterator[Row]:
    """Other outputs would give other results here too, which says nothing new."""
    before = comparison.snapshot.usage
    now = usage(comparison.side) if before and comparison.agrees else before
    for name, expected in before.items():
        if name not in now and OFFERS.get(name, Need.GENERATION) not in comparison.side.analysis.usage.offers:
            yield CONVENTION, f"It no longer has the {name}."
        elif name not in now:
            yield CHANGED, f"Its {name} now fails `check`, or can no longer be called as recorded."
        elif now[name].shape != expected.shape:
            yield NOT_CHECKED, f"The recorded results of its {name}, which is now called in another way."
        elif difference(now[name], expected) > COARSE:
            yield CHANGED, f"Its {name} gives other results."


def _moved(comparison: Comparison) -> Iterator[Row]:
    """The one case in which an old checkpoint loads without complaint and gives other results."""
    side, slots = comparison.side, comparison.fit.slots
    named = roles.at_addresses(comparison.snapshot.facts.weights, side.weights)
    fitting = {key: slot for key, slot in named.items() if slot.shape == slots[key].shape}
    moved = {side.names(slot)[0] for key, slot in fitting.items() if not torch.equal(slot.read(), slots[key].read())}
    if said := rows.storing(comparison):
        yield CONVENTION, " ".join([*said.values(), CARRY])
    elif moved:
        yield CONVENTION, f"The parameters {some(sorted(moved), 3)} now mean something else. {CARRY}"

"""`record` what a module does before a refactor, and `verify` that it does the same after it."""

import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from ..calling.calls import runs
from ..calling.channel import ADDITIVE, BLOCKED
from ..core.weights import randomise
from ..reports.wording import count, some
from . import matching, roles, store
from .comparison import CHANGED, Comparison, causes, new_faults
from .result import BY_NAME, CONVENTION, NOT_CHECKED, Result, Row, Unusable
from .snapshot import Facts, frozen_in, slots_of, take
from .specimen import Specimen, Target, opened
from .trials import INPUTS, spread

Folder = str | os.PathLike[str]
# Changes that the output of one call in eval mode cannot show.
UNSEEN = ("dropout.", "call.state-kept", "call.changes-its-input", "parameters.unregistered")


def record(module: Target, directory: Folder, *, overwrite: bool = False, **hints: Any) -> Result:
    """Store what a module computes from random weights, so that `verify` can hold later code to it.

    The hints are those of `check`. Raises ValueError if the folder holds a baseline already, unless `overwrite` is set.
    """
    return warned(recording(module, directory, overwrite, hints), BY_NAME)


def verify(module: Target, directory: Folder, **hints: Any) -> Result:
    """Raise AssertionError, with the first stage that differs and the cause, unless the module behaves as recorded.

    A changed calling convention is a warning. A baseline that is missing, damaged or does not fit raises ValueError.
    """
    __tracebackhide__ = True
    result = verification(module, directory, hints)
    if result.changed:
        raise AssertionError(result)
    return warned(result, CONVENTION)


def warned(result: Result, *labels: str) -> Result:
    if sentences := [f"{label}: {text}" for label, text in result.rows if label in labels]:
        warnings.warn("\n".join(sentences), stacklevel=3)
    return result


def recording(module: Target, directory: Folder, overwrite: bool, hints: dict[str, Any]) -> Result:
    store.require_room(Path(directory), overwrite)
    with opened(module, hints) as specimen:
        held = roles.held(slots_of(specimen))
        weights = [parameter for parameter in specimen.borrowed.parameters if parameter in held]
        randomise(weights, seed=2)
        for parameter in weights:
            parameter.data.copy_(parameter.data.half())  # two bytes each on disk, and nothing lost
        snapshot = take(specimen, torch.float16)
    size, facts = store.save(snapshot, Path(directory), overwrite), snapshot.facts
    held_by = f"{count(len(snapshot.weights), 'weight')} by {'role' if facts.by_role else 'name'}"
    rows = [("Stored", f"{held_by} and {count(len(snapshot.trials), 'call')}, in {decimal(size)}.")]
    if not facts.by_role:
        rows.append((BY_NAME, "Not every weight's role was found, so the parameters must keep their names and shapes."))
    rows += [("As it is", f"{id}: {summary}") for id, summary in facts.findings.items()]
    return Result(f"{facts.name} is recorded in {directory}", rows + snapshot.gaps)


def verification(module: Target, directory: Folder, hints: dict[str, Any]) -> Result:
    snapshot = store.load(Path(directory))
    facts = snapshot.facts
    versions = [("torch", f"Recorded with {facts.torch}, verified with {torch.__version__}.")]
    with opened(module, hints) as specimen:
        differs = f"{specimen.name} differs from the baseline in {directory}"
        matching.require_same_inputs(snapshot, specimen)
        try:
            slots, by_role = matching.match(snapshot, specimen)
        except matching.Misfit as misfit:
            if not new_faults(facts, specimen):
                raise
            return Result(differs, [(CHANGED, str(misfit)), *causes(facts, specimen)], changed=True)
        matching.load(snapshot.weights, slots)
        comparison = Comparison(snapshot, specimen, slots)
        training = list(_training(comparison))
        changes = [*comparison.differences(), *_losses(comparison), *_misread(comparison)]
        changes += [*_behaviour(facts, specimen, slots), *(row for row in training if row[0] == CHANGED)]
        notes = [*comparison.conventions(), *(_moved(facts, specimen, slots) if by_role else ())]
        notes += [matching.NAMES_USED] * (not by_role)
        notes += [*comparison.gaps(), *snapshot.gaps, *(row for row in training if row[0] != CHANGED)]
        if changes:
            return Result(differs, [*changes, *causes(facts, specimen), *notes, *versions], changed=True)
        if not comparison.compared:
            raise Unusable(f"{specimen.name} does not fit: it takes none of the recorded calls.")
        if faults := sorted({*new_faults(facts, specimen)}):
            notes.append((NOT_CHECKED, f"No recorded call shows it, but `check` now finds {', '.join(faults)}."))
    return Result(f"{specimen.name} behaves as recorded in {directory}", [comparison.agreement, *notes])


def _losses(comparison: Comparison) -> Iterator[Row]:
    """An input whose argument is gone is a new convention. One that is still accepted, and ignored, is a change."""
    facts, arguments = comparison.snapshot.facts, comparison.specimen.convention.parameters
    inputs = [what for what in comparison.lost if what in INPUTS.values()]
    removed = len(arguments) <= len(facts.arguments) - len(inputs)
    for what in comparison.lost:
        if what not in inputs:
            yield CHANGED, f"It no longer obeys the {what}."
        elif not removed or any(f"`{name}`" in facts.calling[what] for name in arguments):
            yield CHANGED, f"It no longer reads the {what}."


def _misread(comparison: Comparison) -> Iterator[Row]:
    """Going over to additive masks is a new convention, unless a caller's boolean one is silently added as 0 and 1."""
    convention = comparison.specimen.convention
    for name in comparison.snapshot.facts.booleans:
        if (channel := convention.channels.get(name)) and channel.code == ADDITIVE:
            as_before = convention.given({name: replace(channel, code=BLOCKED)})
            cases = [spread(trial.case, convention.widths) for trial, _ in comparison.compared if not trial.layers]
            if any(runs(as_before, case) for case in cases if channel.is_needed(case)):
                yield CHANGED, f"`{name}` still accepts a boolean mask, but obeys only an additive one."


def _behaviour(facts: Facts, specimen: Specimen, slots: roles.Slots) -> Iterator[Row]:
    now = {finding.id for finding in specimen.findings}
    if unseen := sorted(id for id in now ^ facts.findings.keys() if id.startswith(UNSEEN)):
        yield CHANGED, f"What it does in training or between calls: {', '.join(unseen)}."
    if flipped := sorted({*facts.frozen} ^ {*frozen_in(slots, specimen)}):
        yield CHANGED, f"Frozen before or now, but not both: {some(flipped, 3)}."


def _training(comparison: Comparison) -> Iterator[Row]:
    plain, before = comparison.snapshot.trials[0][0], comparison.snapshot.facts.drops
    now = comparison.specimen.drops(plain) if plain.name not in comparison.skipped else None
    if before is None or now is None:
        yield NOT_CHECKED, "The amount of dropout in training, which could not be counted."
    elif not math.isclose(before, now, rel_tol=1e-6):
        yield CHANGED, f"In training, dropout takes {now:.6g} entries of a call on average. It took {before:.6g}."


def _moved(facts: Facts, specimen: Specimen, slots: roles.Slots) -> Iterator[Row]:
    """The one case in which an old checkpoint loads without complaint and gives other results."""
    named = roles.at_addresses(facts.weights, specimen.borrowed)
    fitting = {key: slot.read() for key, slot in named.items() if slot.shape == slots[key].shape}
    if moved := [key for key, value in fitting.items() if not torch.equal(value, slots[key].read())]:
        advice = "Carry checkpoints over with `transfer`, not `load_state_dict`."
        yield CONVENTION, f"The parameters that held {some(moved, 3)} now mean something else. {advice}"

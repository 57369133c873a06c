"""`record` what a module does before a refactor, and `verify` that it does the same after it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from .. import runner
from ..analysis import Analysis, analyse
from ..calling.hints import Hints
from ..judging.usage import with_usage
from ..judging.verdict import judge, judge_alone
from ..reading.alone.read import read_alone
from ..reports.wording import count
from ..tracing.borrow import Borrowed
from ..tracing.exclusive import exclusive
from . import changes, format_1, matching, roles, rows, store
from .comparison import Comparison, compared
from .differences import as_difference, gone, in_traits, new_faults
from .examples import by_example, is_valid, storable, with_values_of
from .folder import require_room
from .lengths import lengths_of, said_of, switches_of, unreached
from .result import BY_NAME, CHANGED, CONVENTION, DIFFERS, NOT_CHECKED, UNCHECKED, NoCall, Result, Row, Unusable, warned
from .side import Analyse, Side, Target, opened
from .snapshot import Snapshot, take
from .trials import plan_for, trials_of

Folder = str | os.PathLike[str]
WARNING = "Warning"
DRIFTED = (
    NOT_CHECKED,
    "This baseline's calls moved the statistics of its BatchNorm, and it does not hold them. "
    "Record it again from the code as it was.",
)
UNSTORABLE = "and a baseline can hold only tensors, numbers and texts, in tuples, lists and dicts."


def record(module: Target, directory: Folder, *, overwrite: bool = False, **hints: Any) -> Result:
    """Store what a module computes from random weights, so that `verify` can hold later code to it.

    The hints are those of `check`. Raises ValueError if the folder holds a baseline already, unless `overwrite` is set.
    """
    with exclusive():
        return warned(recording(module, directory, overwrite, hints), BY_NAME)


def verify(module: Target, directory: Folder, **hints: Any) -> Result:
    """Raise AssertionError, with the first stage that differs and the cause, unless the module behaves as recorded.

    A changed calling convention is a warning. A baseline that is missing, damaged or does not fit raises ValueError.
    """
    __tracebackhide__ = True
    with exclusive():
        result = verification(module, directory, hints)
        if result.changed:
            raise AssertionError(result)
        if not result:
            raise Unusable(result)
        return warned(result, CONVENTION, WARNING)


def recording(
    module: Target, directory: Folder, overwrite: bool, hints: Mapping[str, Any], staging: Path | None = None
) -> Result:
    """With `staging`, the baseline is left there for the caller to move."""
    require_room(Path(directory), overwrite)
    with _checked(module, hints, None) as side:
        slots = side.roles if side.roles is not None and side.has_formulas else roles.by_name(side.weights)
        plan = plan_for(side)
        trials = [*trials_of(side, plan, lengths_of(side)), *(() if side.is_by_example else plan.long_rows())]
        example = storable(side.analysis.hints.example) if side.analysis.hints.example else None
        if side.is_by_example and not example:
            raise Unusable(f"{side.name} takes no call but the example, {UNSTORABLE}")
        trials = [each for each in trials if example or not each.given]
        snapshot = take(side, slots, side.draw(slots), trials, by_role=slots is side.roles)
        facts = replace(snapshot.facts, drops=changes.drops(side, snapshot.plain))
        snapshot = replace(snapshot, facts=facts, usage=changes.usage(side), example=example)
        beyond = _beyond(snapshot, side)
    size = store.save(snapshot, staging or Path(directory), overwrite)
    held = f"{count(len(snapshot.weights), 'weight')} by {'role' if facts.by_role else 'name'}"
    further = [*(f"its {name}" for name in snapshot.usage), *(["the values of your example"] if example else [])]
    stored = ", ".join([held, count(len(snapshot.trials), "call"), *further])
    said = [("Stored", f"{stored}, in {decimal(size)}.")]
    if not facts.by_role:
        said.append((BY_NAME, "Not every weight's role was found, so the parameters must keep their names and shapes."))
    said += [("As it is", f"{id}: {facts.findings[id]}") for id in facts.faults]
    return Result(f"{facts.name} is recorded in {directory}", said + beyond + snapshot.gaps)


def verification(module: Target, directory: Folder, hints: Mapping[str, Any]) -> Result:
    snapshot = store.load(Path(directory))
    with _checked(module, hints, snapshot) as side:
        matching.require_same_inputs(snapshot, side)
        fits = matching.by_role(snapshot, side, side.roles) if snapshot.facts.by_role and side.roles is not None else []
        return _verdict(compared(snapshot, side, [*fits, matching.by_name(snapshot, side)]), directory)


@contextlib.contextmanager
def _checked(module: Target, hints: Mapping[str, Any], recorded: Snapshot | None) -> Iterator[Side]:
    """With all that `check` finds, or else under the example alone."""
    name, allow = runner.name_of(module), hints.get("allow", ())
    allowed = [allow] if isinstance(allow, str) else [*allow]

    def check(borrowed: Borrowed, given: Hints) -> Analysis:
        if (offered := with_values_of(given, stored)) is not given and is_valid(borrowed, offered):
            given = offered
        alone, analysis = read_alone(borrowed, given), with_usage(analyse(borrowed, given, progress), progress)
        report = judge_alone(name, borrowed, alone, allowed) if alone else judge(name, analysis, allowed, progress)
        waived = (replace(each, severity="variant") if each.id in allowed else each for each in report.findings)
        return replace(analysis, findings=tuple(waived))

    given = Hints(**{key: value for key, value in hints.items() if key != "allow"}, may_crop=False)
    given = replace(given, may_be_sound=not recorded or recorded.facts.format > 2)
    stored, format_1 = (recorded.example, recorded.facts.format == 1) if recorded else (None, False)
    with runner._progress(name) as progress, contextlib.ExitStack() as stack:

        def side_by(analyse: Analyse, given: Hints) -> Side:
            return stack.enter_context(opened(module, given, analyse, runner.PARAMETER_LIMIT, format_1))

        if recorded and recorded.facts.by_example:
            side = side_by(by_example, with_values_of(given, stored))
        else:
            try:
                side = side_by(check, given)
            except NoCall:
                if recorded or not given.example:
                    raise
                side = side_by(by_example, given)
        progress("making the recorded calls")
        yield side


def _beyond(snapshot: Snapshot, side: Side) -> list[Row]:
    """Older baselines verify at the lengths that they hold."""
    facts = snapshot.facts
    beyond = unreached(side, facts.switches | switches_of([side.borrowed.module]), snapshot.longest)
    return [said_of(beyond, snapshot.longest, "Record")] if beyond and facts.format > 2 and not facts.longest else []


def _verdict(comparison: Comparison, directory: Folder) -> Result:
    side, facts, misfits = comparison.side, comparison.snapshot.facts, comparison.fit.misfits
    faults, is_old = new_faults(facts, side), facts.format == 1
    if misfits and not faults:
        raise Unusable(_misfit(comparison))
    certain = [each for each in faults if not is_old or format_1.would_have_seen(facts, side, each)]
    if _holds_drifted_statistics(comparison) and not certain:
        return Result(f"{side.name} is unchecked against the baseline in {directory}", [DRIFTED], UNCHECKED)
    traits = list(in_traits(facts, side, "the baseline", 0))
    if comparison.agrees and (not facts.is_read or any(id in facts.faults for id in gone(facts, side))):
        traits = [each for each in traits if each.stages != ["wiring"]]  # the layout was misread then, and is the same
    more = [each.row(CHANGED) for each in misfits] or list(changes.changes(comparison))
    changed = [row for row in more if row[0] == CHANGED]
    notes = [*rows.notes(comparison), *(row for row in more if row[0] != CHANGED), *[format_1.COVERAGE] * is_old]
    if comparison.failed or changed or traits or certain:
        causes = [*traits, *map(as_difference, faults), *rows.merged(comparison)]
        said = [*rows.outputs(comparison), *changed, *(each.row() for each in causes), *format_1.options(facts, side)]
        said += [
            ("No longer", f"{id}: {summary}")
            for id, summary in gone(facts, side).items()
            if is_old or id in facts.faults
        ]
        said += [*notes, ("torch", f"Recorded with {facts.torch}, verified with {torch.__version__}.")]
        title = f"{side.name} differs from the baseline in {directory}"
        return Result(title, said, DIFFERS, causes, rows.steps(comparison, causes))
    if not comparison.outcomes:
        raise Unusable(f"{side.name} does not fit: it takes none of the recorded calls.")
    doubts = [(WARNING, f"The baseline cannot tell whether this is new. {each.id}: {each.summary}") for each in faults]
    said = [*rows.outputs(comparison), *doubts, *notes]
    if beyond := _beyond(comparison.snapshot, side):
        return Result(f"{side.name} is unchecked on long inputs", [*beyond, *said], UNCHECKED)
    return Result(f"{side.name} behaves as recorded in {directory}", said, steps=rows.steps(comparison, []))


def _holds_drifted_statistics(comparison: Comparison) -> bool:
    """Calls in training mode do not read them, so a difference there is a change."""
    has_statistics = any(name.endswith("running_mean") for name, _ in comparison.side.borrowed.module.named_buffers())
    only_in_eval = comparison.failed and not any(each.trial.training for each in comparison.failed)
    return bool(comparison.snapshot.facts.format < 3 and has_statistics and only_in_eval)


def _misfit(comparison: Comparison) -> str:
    side, facts = comparison.side, comparison.snapshot.facts
    unread = side.name if facts.by_role else f"the earlier {facts.name}"
    by_name = [f"Weights were matched by name, as {unread} shows no roles."] * (not comparison.fit.by_role)
    return " ".join(
        [
            f"{side.name} does not fit.",
            *(" ".join(each.row()[1].splitlines()) for each in comparison.fit.misfits),
            *by_name,
        ]
    )

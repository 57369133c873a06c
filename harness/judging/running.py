"""Run clauses on subjects, and keep what became of each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ..core.causes import Finding
from ..core.clause import Broken, Clause, NotRun, Undecided
from ..core.subject import Subject
from ..reports.report import Outcome
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, describe, place_of
from .clauses import clauses
from .failures import CRASH, NOTES

STATUSES = "failed", "passed", "not run"  # over several subjects, the first that occurs counts


def failures(outcomes: Sequence[Outcome]) -> dict[str, str]:
    """Each failing clause's message, by its id."""
    return {outcome.id: outcome.detail for outcome in outcomes if outcome.status == "failed"}


def with_trials(
    borrowed: Borrowed, outcomes: list[Outcome], trials: Iterable[tuple[Subject, Sequence[str]]]
) -> list[Outcome]:
    """With the failures of some clauses on further subjects."""
    failed, everything = dict[str, str](), clauses()
    for subject, ids in trials:
        for clause in (each for each in everything if each.id in ids and subject.kind in each.kinds):
            status, detail = _run(borrowed, clause, subject, [])
            failed |= {clause.id: detail} if status == "failed" else {}
    return [replace(each, status="failed", detail=failed[each.id]) if each.id in failed else each for each in outcomes]


def run_clauses(
    borrowed: Borrowed, subjects: list[Subject], progress: Callable[[str], object]
) -> tuple[list[Outcome], list[Finding]]:
    everything, outcomes, findings = clauses(), [], list[Finding]()
    for number, clause in enumerate(everything, 1):
        progress(f"clause {number} of {len(everything)}, {clause.id}")
        results = [_run(borrowed, clause, subject, findings) for subject in subjects if subject.kind in clause.kinds]
        other_kind = "not run", "it is about another kind of module"
        status, detail = min(results, key=lambda result: STATUSES.index(result[0]), default=other_kind)
        outcomes.append(Outcome(clause.id, clause.statement, status, detail))
    return outcomes, findings


def outcome_of(clause: Clause, seen: object, findings: list[Finding]) -> Outcome:
    """Of a clause that takes a kernel or a watched run. What it finds goes to `findings`."""
    try:
        clause.function(seen)
    except NotRun as reason:
        findings += [reason.finding] if isinstance(reason, Undecided) else []
        return Outcome(clause.id, clause.statement, "not run", str(reason))
    except Broken as broken:
        findings += [replace(finding, clause=clause.id) for finding in broken.findings]
        is_fault = any(finding.severity == "fault" for finding in broken.findings)
        detail = str(broken) if is_fault else f"it does not hold, which may be meant. {broken}"
        return Outcome(clause.id, clause.statement, "failed" if is_fault else "not run", detail)
    return Outcome(clause.id, clause.statement, "passed")


def _run(borrowed: Borrowed, clause: Clause, subject: Subject, findings: list[Finding]) -> tuple[str, str]:
    """The status and its detail. Notes and crashes go to `findings`."""
    if lacking := subject.lacks(clause):
        return "not run", f"it needs {lacking[0].value}"
    borrowed.reset()
    try:
        clause.function(subject, subject.case())
    except Broken as broken:
        findings += [replace(finding, clause=clause.id, is_by_law=True) for finding in broken.findings]
        return "failed", str(broken)
    except Undecided as undecided:
        findings.append(undecided.finding)
        return "not run", str(undecided)
    except NotRun as reason:
        return "not run", str(reason)
    except REFUSALS as error:
        is_verdict = isinstance(error, AssertionError) and not place_of(error).file
        if clause.note:
            findings += [NOTES[clause.note].seen()] * is_verdict
            return "not run", "it is required only under a declared contract, and does not hold here"
        if is_verdict:
            return "failed", str(error) or "its assertion fails"
        findings.append(CRASH.seen(describe(error), "", [place_of(error)]))
        return "not run", f"it raised {describe(error)}"
    return "passed", ""

"""Run the clauses on an analysed module, and give one finding for each cause."""

from collections.abc import Callable, Collection
from dataclasses import replace

from ..analysis import Analysis
from ..core.causes import Finding, one_per_cause
from ..core.clause import Broken, Clause, NotRun, Undecided
from ..core.subject import Subject
from ..laws.precision import own_precision
from ..reading.alone.calls import Alone
from ..reading.masks.causes import UNREAD
from ..reports.report import Outcome, Report
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, describe, place_of
from .clauses import clauses
from .description import design, not_exercised, phrases
from .failures import CRASH, NOTES, OF_BEHAVIOUR, explain_failures, with_smallest_failure
from .subjects import subjects_of

STATUSES = "failed", "passed", "not run"  # over several subjects, the first that occurs counts
REFERENCES = {
    "attention": "torch.nn.MultiheadAttention",
    "encoder_layer": "torch.nn.TransformerEncoderLayer",
    "decoder_layer": "torch.nn.TransformerDecoderLayer",
    "encoder": "torch.nn.TransformerEncoder",
    "decoder": "torch.nn.TransformerDecoder",
    "transformer": "torch.nn.Transformer",
    "positional": "the positional formula",
    "norm": "torch.nn.LayerNorm",
    "feedforward": "the feed-forward's formula",
    "mask": "the masks' definition",
    "rotary": "the positional formula",
}


def judge(name: str, analysis: Analysis, allowed: Collection[str], progress: Callable[[str], object]) -> Report:
    borrowed, reading = analysis.borrowed, analysis.reading
    subjects = subjects_of(analysis, allowed)
    if analysis.masks is None:
        return replace(unread(name, list(analysis.findings)), reading=phrases(analysis, subjects))
    precision = own_precision(borrowed, reading.convention, subjects.layers, analysis.longest)
    outcomes, noted = _run_clauses(borrowed, subjects.all, progress)
    failed = {outcome.id: outcome.detail for outcome in outcomes if outcome.status == "failed"}
    findings = one_per_cause([*analysis.findings, *explain_failures(analysis, failed), *precision.findings, *noted])
    faults = [finding for finding in findings if finding.severity == "fault"]
    if any(finding.id not in allowed for finding in faults):
        findings = [each for each in findings if each.cause not in (CRASH, UNREAD, *NOTES.values())]
    elif faults:
        outcomes = [_excused(outcome, faults) for outcome in outcomes]
    said = [
        *phrases(analysis, subjects),
        *(phrase for each in (*analysis.evidence, precision) for phrase in each.phrases),
    ]
    said += [f"longest input {analysis.longest}"]
    said += [f"not exercised: {what}" for what in not_exercised(analysis, precision.not_exercised)]
    reference = REFERENCES.get(subjects.layers.kind if subjects.layers else reading.kind or "", "torch.nn")
    findings = [with_smallest_failure(finding, subjects.layers) for finding in findings]
    kind = reading.kind or ("model" if subjects.model else None)
    return Report(name, kind, reference, findings, outcomes, said, design=design(analysis))


def judge_alone(name: str, borrowed: Borrowed, alone: Alone, allowed: Collection[str]) -> Report:
    outcomes, noted = _run_clauses(borrowed, [alone.subject], lambda step: None)
    findings, kind = one_per_cause([*alone.findings, *noted]), alone.subject.kind
    faults = [finding for finding in findings if finding.severity == "fault"]
    if faults and all(finding.id in allowed for finding in faults):
        outcomes = [_excused(outcome, faults) for outcome in outcomes]
    return Report(
        name, kind, REFERENCES[kind], findings, outcomes, [*alone.phrases], design={kind: "; ".join(alone.phrases)}
    )


def unread(name: str, findings: list[Finding]) -> Report:
    outcomes = [Outcome(each.id, each.statement, "not run", "the module was not read") for each in clauses()]
    return Report(name, findings=one_per_cause(findings), clauses=outcomes)


def waive(report: Report, allowed: Collection[str]) -> None:
    for finding in report.findings:
        if finding.id in allowed and finding.severity == "fault":
            finding.severity = "variant"
    found = {finding.id for finding in report.findings}
    report.warnings += [f"allow={id!r} matches no finding" for id in allowed if id not in found]


def _excused(outcome: Outcome, waived: list[Finding]) -> Outcome:
    """A fault that no formula expresses still breaks its clauses. They neither pass nor count against the module."""
    if outcome.status != "failed" or (outcome.id in OF_BEHAVIOUR and all(each.cause.local for each in waived)):
        return outcome
    return replace(outcome, status="not run", detail=f"the waived {', '.join(each.id for each in waived)} rules it out")


def _run_clauses(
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


def _run(borrowed: Borrowed, clause: Clause, subject: Subject, findings: list[Finding]) -> tuple[str, str]:
    """The status and its detail. Notes and crashes go to `findings`."""
    if lacking := subject.lacks(clause):
        return "not run", f"it needs {lacking[0].value}"
    borrowed.reset()
    try:
        clause.function(subject, subject.case())
    except Broken as broken:
        findings += [replace(finding, clause=clause.id) for finding in broken.findings]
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

"""Run the clauses on an analysed module, and give one finding for each cause."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache

from ..analysis import Analysis
from ..calling.calls import Uncallable
from ..core.causes import UNCALLABLE, UNCONFIRMED, UNREADABLE, Finding, one_per_cause
from ..core.clause import Need
from ..core.subject import Subject
from ..core.usage import Usage
from ..laws.precision import own_precision
from ..reading.alone.calls import Alone
from ..reading.crashes import own_mistake
from ..reading.masks.causes import UNREAD
from ..reading.subject import widened
from ..reports.report import Aspect, Outcome, Report
from ..tracing.borrow import Borrowed
from ..tracing.depth import Stack, repeats_of
from ..tracing.ops import describe, place_of
from .aspects import aspects
from .clauses import clauses, usage_clauses
from .description import design, facts, not_exercised, phrases
from .failures import CRASH, NOTES, OF_BEHAVIOUR, explain_failures, explain_laws, with_smallest_failure
from .running import failures, run_clauses, with_trials
from .subjects import subjects_of
from .witnesses import STRICTER, confirmed, trials, with_large_scores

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
        doubts = [confirmed(finding, [], False) for finding in analysis.findings]
        return replace(unread(name, doubts), reading=phrases(analysis, subjects))
    precision = cache(lambda: own_precision(borrowed, reading.convention, subjects.layers, analysis.longest))
    for subject in subjects.all[-1:]:
        subject.own_dtype = precision
    outcomes, named = run_clauses(borrowed, subjects.all, progress)
    outcomes = [_of_usage(each, analysis.usage) for each in outcomes]
    findings = one_per_cause([*analysis.findings, *explain_failures(analysis, failures(outcomes), named), *named])
    suspected = [each for each in findings if each.severity == "fault" and not each.clause and each.id not in allowed]
    outcomes = with_trials(borrowed, outcomes, trials(analysis, subjects, suspected)) if suspected else outcomes
    failed, is_known = [*failures(outcomes)], reading.call_is_known
    findings = one_per_cause(each if each.id in allowed else confirmed(each, failed, is_known) for each in findings)
    outcomes, findings = _settled(outcomes, findings, allowed)
    untried = [*not_exercised(analysis, precision().not_exercised, subjects.exercised)]
    said = phrases(analysis, subjects) + [
        phrase for each in (*analysis.evidence, precision()) for phrase in each.phrases
    ]
    said += [f"longest input {analysis.longest}", *(f"not exercised: {what}" for what in untried)]
    reference = REFERENCES.get(subjects.layers.kind if subjects.layers else reading.kind or "", "torch.nn")
    if analysis.causal and reference == REFERENCES["encoder"] and any(each.severity == "variant" for each in findings):
        reference = "the decoder-only Transformer"  # torch has no such class, and nobody would call a Llama an encoder
    findings = [with_smallest_failure(finding, subjects.layers) for finding in findings]
    kind = reading.kind or ("model" if subjects.model else None)
    by_aspect = [*aspects(outcomes, findings, facts(analysis)), *[Aspect("Not tried", "", untried)] * bool(untried)]
    return Report(name, kind, reference, findings, outcomes, said, design=design(analysis), aspects=by_aspect)


def _of_usage(outcome: Outcome, usage: Usage) -> Outcome:
    """Those clauses have run already."""
    if not (clause := usage_clauses().get(outcome.id)):
        return outcome
    lacking = [f"it needs {need.value}" for need in clause.needs - usage.offers]
    status, detail = usage.outcomes.get(clause.id, ("not run", [*lacking, "an earlier clause kept it from running"][0]))
    return replace(outcome, status=status, detail=detail)


def _settled(
    outcomes: list[Outcome], findings: list[Finding], allowed: Collection[str]
) -> tuple[list[Outcome], list[Finding]]:
    """A fault makes lesser doubts moot, and without one no clause stands as failed."""
    faults = [finding for finding in findings if finding.severity == "fault"]
    if any(finding.id not in allowed for finding in faults):
        return outcomes, [each for each in findings if each.cause not in (CRASH, UNREAD, UNCONFIRMED, *NOTES.values())]
    if faults:
        return [_excused(outcome, faults) for outcome in outcomes], findings
    guess = "it fails on a call that was guessed, which carries no blame"
    return [
        replace(each, status="not run", detail=guess) if each.status == "failed" else each for each in outcomes
    ], findings


def judge_given(name: str, borrowed: Borrowed, subject: Subject, progress: Callable[[str], object]) -> Report:
    """The laws alone, on one call."""
    outcomes, named = run_clauses(borrowed, [subject], progress)
    faults = [each for each in named if each.severity == "fault"] or [*explain_laws(failures(outcomes))]
    return Report(name, findings=faults, clauses=outcomes)


def with_laws(report: Report, laws: Report) -> Report:
    """What the reading has left open, the laws decide on the user's own call."""
    outcomes = [law if law.status != "not run" else own for law, own in zip(laws.clauses, report.clauses, strict=True)]
    kept = [each for each in report.findings if each.cause not in (UNCALLABLE, CRASH)]
    kept += [] if any(each.cause.blocks for each in kept) else [UNREADABLE.seen()]
    findings = one_per_cause([*laws.findings, *kept])
    facts = {each.name: each.details for each in report.aspects if each.name == "Arithmetic"}
    return replace(report, findings=findings, clauses=outcomes, aspects=[*aspects(outcomes, findings, facts)])


def with_repeats(report: Report, stacks: Sequence[Stack]) -> Report:
    """What was found in a layer holds in those that it stands for."""
    for finding in report.findings:
        repeats = (replace(each, path=path) for each in finding.places for path in repeats_of(stacks, each.path))
        finding.places = [*dict.fromkeys([*finding.places, *repeats])]
    read = ", ".join(f"{each.kept} of the {len(each.layers)} layers of {each.path}" for each in stacks)
    return replace(report, aspects=[*report.aspects, Aspect("Judged", "", [read, "the others compute the same"])])


def judge_uncallable(name: str, borrowed: Borrowed, failure: Uncallable) -> Report:
    """It is a fault only if no other arguments could have prevented the error."""
    convention, error = failure.likeliest, failure.error
    convention = convention and convention.without_optional_inputs()
    if convention and (mistakes := list(own_mistake(borrowed, convention, convention.case()))):
        subject = Subject(
            borrowed.module, "model" if convention.tokens else "module", widened(convention), dict(convention.widths)
        )
        subject = replace(subject, sizes=convention.sizes, offers=frozenset({Need.DOUBT}))
        outcomes = with_trials(borrowed, unread(name, []).clauses, [(subject, ["call.runs"])])
        return Report(name, findings=[confirmed(mistakes[0], [*failures(outcomes)], False)], clauses=outcomes)
    return unread(name, [UNCALLABLE.seen(describe(error), "", [place_of(error)])])


def judge_alone(name: str, borrowed: Borrowed, alone: Alone, allowed: Collection[str]) -> Report:
    subject = alone.subject
    outcomes, noted = run_clauses(borrowed, [subject], lambda step: None)
    findings, kind = one_per_cause([*alone.findings, *noted]), subject.kind
    stricter = [STRICTER[each.id] for each in findings if each.id in STRICTER]
    outcomes = with_trials(borrowed, outcomes, [(replace(subject, offers=subject.offers | {Need.DOUBT}), stricter)])
    if any(each.id == "mask.weak-fill" for each in findings):
        outcomes = with_trials(borrowed, outcomes, with_large_scores(subject))
    findings = [each if each.id in allowed else confirmed(each, [*failures(outcomes)], True) for each in findings]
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
        if finding.id in allowed and (finding.severity == "fault" or finding.cause.blocks):
            finding.severity, finding.cause = "variant", replace(finding.cause, blocks=False)
    found = {finding.id for finding in report.findings}
    report.warnings += [f"allow={id!r} matches no finding" for id in allowed if id not in found]


def _excused(outcome: Outcome, waived: list[Finding]) -> Outcome:
    """A fault that no formula expresses still breaks its clauses. They neither pass nor count against the module."""
    if outcome.status != "failed" or (outcome.id in OF_BEHAVIOUR and all(each.cause.local for each in waived)):
        return outcome
    return replace(outcome, status="not run", detail=f"the waived {', '.join(each.id for each in waived)} rules it out")

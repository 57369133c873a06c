"""`check`: run the clauses on anyone's module."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from torch import nn

from .calling.calls import Uncallable, materialised
from .calling.hints import BadHint, Hints
from .core.causes import UNCALLABLE, UNREADABLE, Finding, one_per_cause
from .core.clause import Clause, NotRun
from .core.subject import Subject
from .core.weights import members
from .diagnosis.description import phrases
from .diagnosis.examination import Examination
from .diagnosis.failures import CRASH, NOTES, explain_failures
from .diagnosis.masking import UNREAD
from .judging.clauses import clauses as clauses
from .reports.report import Outcome, Report
from .tracing.borrow import borrow
from .tracing.ops import REFUSALS, describe, place_of
from .usage.examine import prepared

PARAMETER_LIMIT = 200_000_000  # the work takes about 50 bytes for each
REFERENCES = {
    "attention": "torch.nn.MultiheadAttention",
    "encoder_layer": "torch.nn.TransformerEncoderLayer",
    "decoder_layer": "torch.nn.TransformerDecoderLayer",
    "encoder": "torch.nn.TransformerEncoder",
    "decoder": "torch.nn.TransformerDecoder",
    "transformer": "torch.nn.Transformer",
    "positional": "the positional formula",
}


def check(
    module: nn.Module | Callable[..., Any],
    *,
    kind: str | None = None,
    heads: int | None = None,
    call: Callable[..., Any] | None = None,
    example: tuple[Any, Any] | None = None,
    pad_id: int | None = None,
    allow: Iterable[str] = (),
    generate: Callable[..., Any] | None = None,
) -> Report:
    """Check an attention, a layer, a stack, a positional encoding or a whole model, and name what is wrong with it.

    The module comes back as it was. The keywords are hints for what cannot be found: `example=(args, kwargs)` is one
    valid call, `call=lambda module, src, tgt: ...` wraps the call, and `allow` lists causes that are meant.
    """
    hints = Hints(kind, heads, call, example, pad_id, generate)
    report = Report(getattr(module, "__name__", type(module).__name__))
    module = as_module(module)
    size = sum(
        p.numel() for p in members(module).values() if isinstance(p, nn.Parameter) and not nn.parameter.is_lazy(p)
    )
    if size > PARAMETER_LIMIT:
        report.findings = [
            UNREADABLE.seen(f"it has {size:,} parameters, and the limit is {PARAMETER_LIMIT:,}; build a smaller one")
        ]
    else:
        try:
            with _progress(report.name) as progress, borrow(materialised(module, hints)) as borrowed:
                _fill(report, Examination(borrowed, prepared(borrowed, hints), progress), progress)
        except BadHint:
            raise
        except Uncallable as failure:
            report.findings = [UNCALLABLE.seen(describe(failure.error), "", [place_of(failure.error)])]
        except REFUSALS as error:
            report.findings = [CRASH.seen(describe(error), "", [place_of(error)])]
    report.clauses = report.clauses or [
        Outcome(c.id, c.statement, "not run", "the module was not read") for c in clauses()
    ]
    _waive(report, [allow] if isinstance(allow, str) else list(allow))
    if kind and report.kind not in (None, kind):
        report.warnings.append(f"kind={kind!r} was given, but the module reads as {report.kind!r}")
    for message in report.warnings:
        warnings.warn(message, stacklevel=2)
    return report


def as_module(target: object) -> nn.Module:
    if isinstance(target, nn.Module):
        return target
    if isinstance(target, type):
        raise TypeError(f"{target.__name__} is a class, expected an instance such as {target.__name__}(...)")
    if not callable(target):
        raise TypeError(f"got {type(target).__name__}, expected a torch.nn.Module or a function")
    module = nn.Module()
    module.forward = target
    return module


@contextlib.contextmanager
def _progress(name: str) -> Iterator[Callable[[str], object]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: None
        return
    with console.status("") as status:
        yield lambda step: status.update(console.render_str(f"{ascii(name)[1:-1]}: {step}", markup=False))


def _fill(report: Report, examination: Examination, progress: Callable[[str], object]) -> None:
    findings: list[Finding] = []
    everything, outcomes = clauses(), []
    for number, clause in enumerate(everything, 1):
        progress(f"clause {number} of {len(everything)}, {clause.id}")
        subjects = [subject for subject in examination.subjects if subject.kind in clause.kinds]
        results = [_run(clause, subject, examination, findings) for subject in subjects]
        order = ("failed", "passed", "not run")
        status, detail = min(
            results, key=lambda r: order.index(r[0]), default=("not run", "it is about another kind of module")
        )
        outcomes.append(Outcome(clause.id, clause.statement, status, detail))
    failed = {outcome.id: outcome.detail for outcome in outcomes if outcome.status == "failed"}
    findings = one_per_cause([*examination.findings, *explain_failures(examination, failed), *findings])
    faulty = any(finding.severity == "fault" for finding in findings)
    report.findings = [
        finding for finding in findings if not (faulty and finding.cause in (CRASH, UNREAD, *NOTES.values()))
    ]
    report.clauses, report.kind, report.reading = outcomes, examination.reading.kind, phrases(examination)
    for each in examination.evidence:
        report.reading += [*each.phrases, *(f"not exercised: {what}" for what in each.not_exercised)]
    report.reference = REFERENCES.get(examination.body.kind if examination.body else report.kind or "", "torch.nn")


def _run(clause: Clause, subject: Subject, examination: Examination, findings: list[Finding]) -> tuple[str, str]:
    if lacking := subject.lacks(clause):
        return "not run", f"it needs {lacking[0].value}"
    examination.borrowed.reset()
    try:
        clause.function(subject, subject.case())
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


def _waive(report: Report, allow: list[str]) -> None:
    for finding in report.findings:
        if finding.id in allow and finding.severity == "fault":
            finding.severity = "variant"
    found = {finding.id for finding in report.findings}
    report.warnings += [f"allow={id!r} matches no finding" for id in allow if id not in found]

"""Run the clauses of `spec/training/` on what was seen."""

import math

from ..core.causes import Finding, one_per_cause
from ..core.clause import Broken, Clause, NotRun
from ..judging.clauses import training_clauses
from ..reports.data import Data
from ..reports.report import Aspect, Outcome, Report
from ..reports.wording import count
from .causes import UNFINISHED
from .record import Run, Step


def judge_run(name: str, run: Run, trouble: str = "") -> Report:
    """`trouble` says why the run ended early, if it did."""
    findings: list[Finding] = []
    outcomes = [_outcome(clause, run, findings) for clause in training_clauses()]
    if trouble or not run.steps:
        findings.append(UNFINISHED.seen(trouble or "It took no optimizer step"))
    steps = max(run.by_optimizer, key=len, default=[])
    watched = f"{count(len(steps), 'step')}, of {count(len(run.backwards), 'micro-batch').replace('chs', 'ches')}"
    aspects = [Aspect("Watched", "", [watched])]
    for title, status in ("Holds", "passed"), ("Not seen", "not run"):
        ids = [each.id.removeprefix("run.") for each in outcomes if each.status == status]
        aspects += [Aspect(title, "", ids)] if ids and run.steps else []
    report = Report(name, "run", "the laws of training", one_per_cause(findings), outcomes, aspects=aspects)
    report.steps = [*map(_measures, steps)]
    return report


def _outcome(clause: Clause, run: Run, findings: list[Finding]) -> Outcome:
    try:
        if not run.steps:
            raise NotRun("the run took no step")
        clause.function(run)
    except NotRun as reason:
        return Outcome(clause.id, clause.statement, "not run", str(reason))
    except Broken as broken:
        for finding in broken.findings:
            finding.clause = clause.id
        findings += broken.findings
        is_fault = any(finding.severity == "fault" for finding in broken.findings)
        detail = str(broken) if is_fault else f"it does not hold, which may be meant. {broken}"
        return Outcome(clause.id, clause.statement, "failed" if is_fault else "not run", detail)
    return Outcome(clause.id, clause.statement, "passed")


def _measures(step: Step) -> Data:
    loss = sum(each.value for each in step.backwards)
    measures = {"loss": loss, "rate": step.state.rate, "gradient norm": step.gradient_norm, "update": step.update}
    return {name: value if math.isfinite(value) else None for name, value in measures.items()}

"""Run the clauses of `spec/training/` on what was seen."""

import math

from ..core.causes import Finding, one_per_cause
from ..core.clause import Clause
from ..judging.clauses import training_clauses
from ..judging.running import outcome_of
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
    if not run.steps:
        return Outcome(clause.id, clause.statement, "not run", "the run took no step")
    return outcome_of(clause, run, findings)


def _measures(step: Step) -> Data:
    loss = sum(each.value for each in step.backwards)
    measures = {"loss": loss, "rate": step.state.rate, "gradient norm": step.gradient_norm, "update": step.update}
    return {name: value if math.isfinite(value) else None for name, value in measures.items()}

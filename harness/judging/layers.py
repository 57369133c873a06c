"""Judge a model layer by layer, where it cannot be read in one piece: stages, towers, windows and conditions.

One layer of each kind is checked with the call that the model makes. The model as a whole gets the laws.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import nn

from ..core.causes import OTHER_DESIGN, UNCALLABLE, UNCONFIRMED, UNREADABLE, Finding, one_per_cause
from ..reading.layers import Layer, Survey
from ..reading.parameters import NEVER_RAN
from ..reports.report import Aspect, Outcome, Report
from .aspects import ARITHMETIC, aspects
from .failures import CRASH
from .running import STATUSES

UNREAD = UNREADABLE, UNCALLABLE, OTHER_DESIGN, CRASH, NEVER_RAN


def is_unread(report: Report) -> bool:
    """On an ordinary call. What shows on a long input only, a layer at its model's length would not show."""
    open_ = [
        each for each in report.findings if each.cause in UNREAD or (each.cause is UNCONFIRMED and not report.kind)
    ]
    return (bool(open_) or _is_miswired(report)) and not any(each.condition for each in report.findings)


def _is_miswired(report: Report) -> bool:
    """That is also what two towers look like, if they are taken for one."""
    return any(each.severity == "fault" and each.id.startswith("wiring.") for each in report.findings)


def by_layers(
    whole: Report, laws: Report, survey: Survey, read: Callable[[Layer], Report], is_known: bool
) -> Report | None:
    """None if it adds nothing to the report on the `whole`. A call that was guessed `is_known` once all is read."""
    if not any(each.cause.blocks for each in whole.findings) and survey.towers < 2:
        return None
    kinds = survey.kinds
    reports = [read(layers[0]) for layers in kinds]
    design = {layer: report.design for layers, report in zip(kinds, reports, strict=True) for layer in layers}
    doubts = [*survey.doubts(lambda layer: bool({"positions", "windows"} & design[layer].keys()))][:1]
    found = [
        each
        for layers, report in zip(kinds, reports, strict=True)
        for each in _placed(report, [layer.path for layer in layers])
    ]
    is_read = not (doubts or any(each.cause.blocks for each in found))
    if not kinds or (not is_read and whole.verdict == "deviates"):
        return None
    kept = [each for each in whole.findings if each.cause.blocks and each.cause not in (*UNREAD, UNCONFIRMED)]
    kept += [each for each in whole.findings if each.is_by_law and each.severity == "fault"]
    findings = one_per_cause([*found, *laws.findings * (is_known or is_read), *doubts, *survey.idle, *kept])
    outcomes = worst_of([each.clauses for each in (*reports, *[laws] * (is_known or is_read))])
    broken = {each.clause for each in kept}
    outcomes = [own if own.id in broken else each for each, own in zip(outcomes, whole.clauses, strict=True)]
    said = [
        *dict.fromkeys(
            phrase
            for each in reports
            for topic, own in each.design.items()
            if topic not in ("layout", "layers")
            for phrase in own.split("; ")
        )
    ]
    judged = (
        f"{len(survey.layers)} of them, in {len(kinds)} kinds"
        if len(kinds) > 1
        else f"{len(survey.layers)} of one kind"
    )
    how = [f"layer by layer ({judged})", "what lies around them by its behaviour only"]
    by_aspect = [*aspects(outcomes, findings, {ARITHMETIC: said}), Aspect("Judged", "", how)]
    by_aspect.append(Aspect("Not tried", "", ["other sizes of input", "a cache, a generation loop or a loss"]))
    return Report(whole.name, "model", "the formulas of its layers", findings, outcomes, said, aspects=by_aspect)


def with_towers(report: Report, module: nn.Module, read: Callable[[nn.Module], Report]) -> Report:
    """Layers that no call has run are checked in the module that holds them. Under a guess, they get no blame."""
    idle = [each for each in report.findings if each.cause is NEVER_RAN]
    if not idle or any(
        each.severity == "fault" or (each.cause.blocks and each not in idle) for each in report.findings
    ):
        return report
    towers = {}
    for place in idle[0].places:
        path = place.path.rpartition(".")[0]
        if not (path and (tower := read(module.get_submodule(path)))):
            return report
        towers[path] = tower
    found = [each for path, tower in towers.items() for each in _placed(tower, [path])]
    findings = one_per_cause([*(each for each in report.findings if each not in idle), *found])
    by_aspect = [replace(each, status="holds") if each.status == "in part" else each for each in report.aspects]
    by_aspect.append(Aspect("Judged", "", [f"{', '.join(towers)} alone, since no call that was found runs it"]))
    outcomes = worst_of([each.clauses for each in (report, *towers.values())])
    return replace(report, findings=findings, clauses=outcomes, aspects=by_aspect)


def worst_of(runs: Sequence[Sequence[Outcome]]) -> list[Outcome]:
    return [min(each, key=lambda outcome: STATUSES.index(outcome.status)) for each in zip(*runs, strict=True)]


def _placed(report: Report, homes: list[str]) -> Iterator[Finding]:
    """In each of these submodules."""
    for finding in report.findings:
        paths = ((place, f"{home}.{place.path}".strip(".")) for home in homes for place in finding.places)
        yield replace(finding, places=[replace(place, path=path) for place, path in paths])

"""Try the ways to build a module until one gives a verdict that does not rest on how it was built."""

import ast
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ...core.causes import Finding
from ...judging.construction import judge_unbuilt, own_mistake
from ...reports.data import ACCEPTED, Data, failure, faults
from ..loading.guard import Strayed, silenced
from ..loading.program import explained
from ..loading.project import Project
from ..verdicts import report_on
from .depth import kinds_of_layer
from .guesses import WIDTH
from .plans import Made, Plan, make
from .scale import LENGTHS

MOST_CHECKS = 3
# The findings that sizes which do not fit together can bring about.
MISFITS = {"unchecked.uncallable", "unchecked.crash", "call.raises"}
OWN_SCALE = "attention.other-scale"  # a variant, which at the written width may be the right scale or a wrong one


@dataclass(frozen=True)
class Trial:
    report: Data
    made: Made | None = None


@dataclass(frozen=True)
class Unbuilt:
    plan: Plan
    error: str
    mistakes: list[Finding]  # if no other arguments could have helped
    strayed: bool  # whether it turned to training, a download or the like


def builds(plans: Iterable[Plan]) -> Iterator[Made | Unbuilt]:
    """Each module that can be built, or else why the first cannot. What fails when shrunk is tried as written."""
    errors, seen = [], set()
    for plan in plans:
        for each in [plan] if plan.filling.guessed else [plan, plan.as_written()]:
            if isinstance(made := _made(each), Unbuilt):
                errors.append(made)
                continue
            yield from [made] if made.text not in seen else []
            seen.add(made.text)
            break
    yield from errors[:1] if not seen else []


def _made(plan: Plan) -> Made | Unbuilt:
    try:
        return make(plan)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Unbuilt(plan, explained(error), own_mistake(error, _may_be_set(plan)), isinstance(error, Strayed))


def _may_be_set(plan: Plan) -> set[str]:
    """The names that the files bind somewhere, if only in a function that was never called."""
    statements = {each for defined in plan.code.definitions for each in defined.program.statements}
    declared = [node.names for each in statements for node in each.nodes if isinstance(node, ast.Global)]
    return {name for names in (*declared, *(each.binds for each in statements)) for name in names}


def judge(project: Project, name: str, built: Iterable[Made | Unbuilt], hints: Data) -> Trial:
    doubtful: list[Trial] = []
    for made in itertools.islice(built, MOST_CHECKS):
        if isinstance(made, Unbuilt):
            report = judge_unbuilt(name, made.mistakes, partial(make, made.plan)) if made.mistakes else None
            return Trial(failure(name, made.error) if report is None else report.to_dict())
        trial = _at_safe_sizes(project, name, _with_every_kind_of_layer(made), hints)
        guessed = made.plan.filling.guessed
        if trial.report["verdict"] in ACCEPTED or not (made.scale.divides and (guessed or _misfits(trial.report))):
            return trial
        doubtful.append(trial)
        agreeing = [each for each in doubtful if not _misfits(each.report) and _causes(each) == _causes(trial)]
        if len(agreeing) > 1 and (not _causes(trial) or _every_guess_varies(agreeing)):
            return agreeing[0]
    return _without_guesses(name, min(doubtful, key=lambda each: not _raises_unguessed(each)))


def checked(project: Project, name: str, module: object, hints: Data) -> Data:
    """A failure that comes of a statement which was not run is no fault of the module."""
    project.uses_of_missing.clear()
    with silenced():
        report = report_on(module, name, hints)
    if project.uses_of_missing and report["verdict"] not in ACCEPTED:
        return failure(name, f"It needs a statement that did not run:\n{project.uses_of_missing[0]}")
    return report


def _with_every_kind_of_layer(made: Made) -> Made:
    """At its own depth, if that has a layer which is like none of the few: one that differs, or never runs."""
    if not made.scale.cuts_layers or isinstance(deep := _made(replace(made.plan, deep=True)), Unbuilt):
        return made
    with silenced(), made.running():
        few = kinds_of_layer(made.module)
    with silenced(), deep.running():
        every = kinds_of_layer(deep.module)
    return made if few is None or (every is not None and every <= few) else deep


def _at_safe_sizes(project: Project, name: str, made: Made, hints: Data) -> Trial:
    """Shrinking must raise no alarm: `scores / 8` is right for heads of 64. So such code is judged as written."""
    small = _trial(project, name, made, hints)
    if _blames_a_new_length(small.report, made) and isinstance(long := _made(replace(made.plan, long=True)), Made):
        made, small = long, _trial(project, name, long, hints)
    has_own_scale = any(finding["id"] == OWN_SCALE for finding in small.report["findings"])
    is_settled = small.report["verdict"] in ACCEPTED and not has_own_scale
    may_differ = made.keeps_an_old_size() or (_misfits(small.report) and made.has_unknown_sizes())
    if not made.scale.replaced() or (made.scale.divides and (is_settled or not may_differ)):
        return small
    if isinstance(wide := _made(made.plan.as_written()), Unbuilt):
        if small.report["verdict"] != "deviates" and made.scale.divides:
            return small
        said = f"Its code may depend on its widths, and it cannot be built with them.\n{wide.error}"
        return Trial(failure(name, said), made)
    return _trial(project, name, wide, hints)


def _trial(project: Project, name: str, made: Made, hints: Data) -> Trial:
    with made.running():
        return Trial(checked(project, name, made.module, hints) | {"built_as": made.text}, made)


def _blames_a_new_length(report: Data, made: Made) -> bool:
    """A table's length may serve as its base too."""
    new = {new for (meant, old), new in made.scale.sizes.items() if meant in LENGTHS and new != old}
    numbers = (re.findall(r"\d+", finding["summary"].replace(",", "")) for finding in faults(report))
    return any(int(number) in new for each in numbers for number in each)


def _misfits(report: Data) -> bool:
    return any(finding["id"] in MISFITS for finding in report["findings"])


def _raises_unguessed(trial: Trial) -> bool:
    return bool(trial.made and not trial.made.plan.filling.guessed and faults(trial.report))


def _causes(trial: Trial) -> list[tuple[str, str]]:
    return [(finding["id"], finding["summary"]) for finding in faults(trial.report)]


def _every_guess_varies(trials: list[Trial]) -> bool:
    """Numbers and switches, that is. A part or a word that does not fit makes the module raise."""
    first, *others = (each.made.plan.filling.guessed for each in trials if each.made)
    risky = [name for name, value in first.items() if value is WIDTH or isinstance(value, int | float)]
    return all(any(other.get(name) is not first[name] for other in others) for name in risky)


def _without_guesses(name: str, trial: Trial) -> Trial:
    """A guess can show that a module is sound, but not that it is faulty."""
    guessed = trial.made.plan.filling.guessed if trial.made else {}
    if not (guessed and trial.report["verdict"] == "deviates"):
        return trial
    said = f"Its verdict depends on {', '.join(guessed)}, which had to be guessed. Write the call out:"
    return Trial(failure(name, f"{said}\n{trial.report['built_as']}"), trial.made)

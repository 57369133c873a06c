"""The half of `transformer-spec check` that stays clear of the user's code, and of torch."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from ..reports.data import ACCEPTED, Data, Solution, failure, faults, listed, own, worst
from ..reports.waivers import unmatched
from . import pretrained
from .errors import TargetError
from .isolation import Stopped, isolated, stop_all
from .loading.folders import SUFFIXES, Group, groups, with_its_scripts
from .submissions import attempts, chosen, is_a_bundle, unpacked

JOB = f"{__package__}.worker:check"
NO_MODEL = "It defines no nn.Module class, and no function that looks like a part of a Transformer."
PRIVATE = "optional", "outline", "standard", "like"  # keys that pass between the two halves, and are in no report
TIMEOUT = 300  # seconds, by default


@dataclass(frozen=True)
class Run:
    hints: Data
    timeout: float
    models_only: bool = False
    solution: Solution | None = None
    alone: bool = True
    marking: bool = False


def held_to(solution: str, run: Run) -> Run:
    """Raises TargetError unless the solution itself is sound, since every mark rests on it."""
    name = Path(solution).name
    reports = _surveyed(solution, replace(run, solution=Solution(name, [])))
    if not reports or worst(reports) not in ACCEPTED:
        said = f"`transformer-spec check {solution}` says why." if reports else NO_MODEL
        causes = ", ".join(finding["id"] for report in own(reports) for finding in faults(report))
        raise TargetError(f"The solution {f'deviates ({causes})' if causes else 'cannot be checked'}. {said}")
    wanted = [report for report in reports if report.get("outline") and not report["skipped"]]
    return replace(run, solution=Solution(name, wanted))


def check_all(runs: Sequence[tuple[str, Run]], jobs: int) -> Iterator[list[Data]]:
    """The reports on each target, in order."""
    alone = jobs == 1 or len(runs) == 1
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from pool.map(lambda each: check_target(each[0], replace(each[1], alone=alone)), runs)
    except BaseException:  # Ctrl-C, which reaches only this thread
        pool.shutdown(wait=False, cancel_futures=True)
        stop_all()
        raise


def check_target(target: str, run: Run) -> list[Data]:
    reports = _surveyed(target, run)
    if run.models_only and all(map(_is_something_else, reports)):
        return []
    reports = reports or [listed(failure(target, NO_MODEL), target)]
    return [
        {key: value for key, value in each.items() if key not in PRIVATE} | {"submission": target} for each in reports
    ]


def _surveyed(target: str, run: Run) -> list[Data]:
    try:
        if (run.marking or run.solution) and is_a_bundle(target):
            with unpacked(target) as (folder, renamed):
                tried = attempts(folder, together=bool(run.solution))
                return renamed(chosen(target, {each: _of_groups(target, each.groups, run) for each in tried}))
        parts = _groups(target)
        if run.hints.get("example") and any(parts):
            raise TargetError("--example fits one module at its own sizes. Name it, as in model.py:EXPR.")
        reports = _of_groups(target, parts, run)
        if reports and not (run.marking or run.solution):
            files = [file for group in parts for file in (group.files if group else [target.partition(":")[0]])]
            reports[0]["warnings"] += unmatched(files, reports)
        return reports
    except TargetError as error:
        return [listed(failure(target, str(error)), target)]


def _of_groups(target: str, parts: Sequence[Group | None], run: Run) -> list[Data]:
    reports = [report for group in parts for report in _reports(target, group, run)]
    return _without_false_praise(_with_parts(_skipping(reports)))


def _groups(target: str) -> Sequence[Group | None]:
    """None for a target that names its module."""
    if pretrained.names_one(target):
        return [None]
    if os.path.isdir(target):
        return groups(Path(target))
    if os.path.isfile(target) and not target.lower().endswith(SUFFIXES):
        raise TargetError(f"{target} is neither a Python file nor a notebook.")
    source = target.removesuffix(":")
    is_file = os.path.isfile(source) or (source.endswith(SUFFIXES) and not re.search(r"\.(py|ipynb):", source))
    return [with_its_scripts(source)] if is_file or re.fullmatch(r"\w+(\.\w+)*", source) else [None]


def _reports(target: str, group: Group | None, run: Run) -> list[Data]:
    """What stops the worker ends the job, so that a hang costs one timeout."""
    reports, doing = [], target
    hints = run.hints | ({"waivers": False} if run.marking or run.solution else {})  # nobody marks their own work
    try:
        for message in isolated(JOB, target, group, hints, run.solution, timeout=run.timeout, alone=run.alone):
            if "doing" in message:
                doing = message["doing"]
            else:
                reports.append(listed(message, target))
    except Stopped as error:
        reports.append(listed(failure(doing, str(error)), doing))
    return reports


def _is_something_else(report: Data) -> bool:
    unread = report["verdict"] == "unchecked" or any(finding["blocks"] for finding in report["findings"])
    return bool(report.get("optional") and unread)


def _skipping(reports: list[Data]) -> list[Data]:
    """What holds no attention and could not be read does not count, unless there is nothing else."""
    idle = [_is_something_else(each) and not each["part_of"] for each in reports]
    others = any(
        not flag and not each["part_of"] and "outline" in each for each, flag in zip(reports, idle, strict=True)
    )
    return [each | {"skipped": flag and others} for each, flag in zip(reports, idle, strict=True)]


def _without_false_praise(reports: list[Data]) -> list[Data]:
    """Work that fails is not told that it "conforms to solution.py", though it has the solution's form."""
    failing = [each for each in own(reports) if each["verdict"] not in ACCEPTED]
    hidden = [each for each in reports if failing and each.get("like") and each["verdict"] in ACCEPTED]
    return [each | {"part_of": failing[0]["name"]} if each in hidden else each for each in reports]


def _with_parts(reports: list[Data]) -> list[Data]:
    """Each report names its parts, and each fault that was given before names the report that has it."""
    first: dict[tuple[str, str], str] = {}
    for report in reports:
        if report["part_of"]:
            earlier = reports[: reports.index(report)]
            owner = next(each for each in reversed(earlier) if each["target"].endswith(f":{report['part_of']}"))
            owner["parts"].append(report["target"].rpartition(":")[2])
            continue
        for finding in faults(report):
            lines = sorted({(place["file"], place["line"]) for place in finding["places"] if place["line"]})
            if lines and first.setdefault((finding["id"], repr(lines)), report["target"]) != report["target"]:
                finding["same_as"] = first[finding["id"], repr(lines)]
    return reports

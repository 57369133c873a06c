"""The half of `transformer-spec check` that runs beside the user's code."""

import ast
import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.fx.experimental.symbolic_shapes  # autograd imports it on first use, which would be once in each job

from .. import runner
from ..judging.clauses import kernel_clauses
from ..judging.likeness import differences, outline
from ..reports.data import Data, Solution, failure
from ..reports.wording import location, split_cell
from .building.candidates import Candidate, Form, candidates
from .building.survey import Survey
from .errors import TargetError, describe
from .loading.folders import Group
from .loading.program import Missing, Program
from .loading.project import opened
from .loading.signs import callee
from .narrow import narrowed
from .resolve import resolve, with_example
from .target import FORMS
from .verdicts import report_on

# Now: once for all jobs, and before a user's file can shadow anything that they import.
runner.clauses()
kernel_clauses()


def check(target: str, group: Group | None, hints: Data, solution: Solution | None) -> Iterator[Data]:
    """Reports, and before any of the user's code is run, `{"doing": target}`."""
    reports = []
    for message in _bare(group, hints, each_alone=bool(solution)) if group else _named(target, hints):
        reports += [] if "doing" in message else [message]
        yield message
    all_were_read = all("outline" in report for report in reports)
    if solution and solution.reports and all_were_read:
        yield differences(target, reports, solution, hints.get("allow", ())).to_dict() | {"like": True}


def _named(target: str, hints: Data) -> Iterator[Data]:
    """`file.py:EXPR`, or a model of transformers. It is imported and built as it was written."""
    torch.manual_seed(0)
    try:
        built, hints = resolve(target, hints, runner.PARAMETER_LIMIT), with_example(hints)
        built = (not hints.get("example") and narrowed(built.module)) or built
    except BaseException as error:  # sys.exit() included
        yield failure(target, describe(error))
        return
    yield {"doing": target}
    report = report_on(built.module, target, hints)
    if built.warning and report["verdict"] == "unchecked":
        report["warnings"].append(built.warning)
    made = type(built.module) if isinstance(built.module, torch.nn.Module) else built.module
    yield report | {"built_as": built.call, "outline": outline(report["name"], made)}


def _bare(group: Group, hints: Data, each_alone: bool) -> Iterator[Data]:
    """A report on everything that the files define. Only what that needs is run, and it is built small."""
    with opened() as project:
        found: list[Candidate] = []
        programs, scripts = [], []
        for source in group.files:
            yield {"doing": source}
            try:
                programs.append(project.open(*_located(source)))
                found += candidates(project, programs[-1], source)
            except Exception as error:
                yield failure(source, describe(error)) | {"target": source}
        for source in group.scripts:
            with contextlib.suppress(SyntaxError, ValueError):  # it is not what is being checked
                scripts.append(project.open(Path(source).resolve()))
        training = [*_training_code([*programs, *scripts])][:1]
        outlines = {each.target: _outline(each) for each in found}
        for message in Survey(project, programs, scripts, found, hints, each_alone).run():
            if "doing" not in message:
                message |= {"outline": outlines[message["target"]], "aspects": message["aspects"] + training}
                training = []
            yield message


def _training_code(programs: list[Program]) -> Iterator[Data]:
    for statement in (each for program in programs for each in program.statements):
        if any(isinstance(node, ast.Call) and callee(node) in ("backward", "Trainer") for node in statement.nodes):
            file = location(split_cell(statement.file)[0], None)
            yield {"name": "Training", "status": "unchecked", "details": [f"`transformer-spec watch {file}` checks it"]}


def _outline(candidate: Candidate) -> Data | None:
    if candidate.form is Form.SCRIPT:
        return None
    return outline(candidate.name, None if isinstance(candidate.value, Missing) else candidate.value)


def _located(source: str) -> tuple[Path, str | None]:
    """The file, and the package that it is in if it was given as `package.module`."""
    if os.path.isfile(source):
        return Path(source).resolve(), None
    if source.endswith((".py", ".ipynb")):
        raise TargetError(f"There is no file {source}.")
    sys.path.append(os.getcwd())
    try:
        spec = importlib.util.find_spec(source)
    except ModuleNotFoundError:
        spec = None
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        raise TargetError(f"There is no file, folder or module {source}. {FORMS}.")
    return Path(spec.origin), spec.parent

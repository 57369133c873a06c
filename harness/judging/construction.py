"""A constructor that raises whatever its arguments are."""

import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from types import ModuleType

from torch import nn

from ..core.causes import Cause, Finding, Place
from ..reports.report import Outcome, Report
from .clauses import building_clause
from .verdict import unread

UNBUILDABLE = Cause(
    "build.raises",
    "It cannot be built: {its constructor has a mistake that no arguments avoid}.",
    "A constructor should run, and call super().__init__() before it sets a layer or a parameter.",
    "Mend the line that raises.",
)


def own_mistake(error: BaseException, may_be_set: Collection[str]) -> list[Finding]:
    """A forgotten `super().__init__()`, or a name that is nowhere."""
    *outer, (frame, line) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is nn.Module.__setattr__.__code__ and "training" not in vars(frame.f_locals["self"]):
        frame, line = outer[-1]
    elif not _is_misspelt(error, may_be_set, in_notebook=not frame.f_code.co_filename.endswith(".py")):
        return []
    return [UNBUILDABLE.seen(f"{type(error).__name__}: {error}", "", [Place("", frame.f_code.co_filename, line)])]


def judge_unbuilt(name: str, mistakes: Sequence[Finding], constructor: Callable[[], object]) -> Report | None:
    """None if the clause builds it after all."""
    clause = building_clause()
    try:
        clause.function(constructor)
    except AssertionError as failure:
        report = unread(name, [replace(each, clause=clause.id) for each in mistakes])
        return replace(report, clauses=[Outcome(clause.id, clause.statement, "failed", str(failure)), *report.clauses])
    return None


def _is_misspelt(error: BaseException, may_be_set: Collection[str], in_notebook: bool) -> bool:
    """A notebook may get its names from elsewhere, and the user's own modules are only partly run."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, ModuleType) and error.obj.__name__.partition(".")[0] in ("torch", "math")
    return type(error) is NameError and error.name not in may_be_set and not in_notebook

"""A pytest plugin: a red run states each failed clause once, then the cause. `--tb=short` gives the tracebacks."""

import textwrap
import traceback
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest

import transformer_spec
from transformer_spec.spec.hooks import sample

from .reading import clause_of

IMPL = Path(__file__).resolve().parents[2] / "impl"


@dataclass(frozen=True)
class Failure:
    item: pytest.Item
    message: str
    example: list[str]


class Failing:
    def __init__(self):
        self.wanted = False
        self.failures = defaultdict(list)  # by clause

    def pytest_collection_finish(self, session):
        option = session.config.option
        self.wanted = option.tbstyle == "auto" and option.verbose < 2 and all(map(clause_of, session.items))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        if self.wanted and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            item.config.option.tbstyle = "no"
            self.failures[clause_of(item)].append(
                Failure(item, describe(call.excinfo.value), example(call.excinfo.value))
            )

    def pytest_terminal_summary(self, terminalreporter):
        if not self.failures:
            return
        terminalreporter.reportchars = ""  # or every failed run is listed once more
        terminalreporter.section("clauses that fail", red=True, bold=True)
        for clause, failures in self.failures.items():
            terminalreporter.line(clause.id, red=True)
            first = failures[0]
            where = f"On {first.item.callspec.id}: " if clause.kinds else ""
            for text in clause.statement, where + first.message, *first.example:
                terminalreporter.line(textwrap.indent(textwrap.fill(text, 116), "    "))
        if items := [failure.item for clause, each in self.failures.items() if clause.kinds for failure in each]:
            terminalreporter.section("the cause", red=True, bold=True)
            terminalreporter.line(cause(items))
        terminalreporter.line(f"\nFor one clause in full: pytest -k {next(iter(self.failures)).id} --tb=short")


def describe(error):
    """The gist of the error and, for a crash, the last line of impl/ that it passed."""
    gist = textwrap.shorten(str(error).partition("\n +")[0], 200)  # pytest goes on to print every operand
    if isinstance(error, AssertionError):
        return gist or "its assertion fails"
    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).is_relative_to(IMPL)]
    place = f", at {Path(ours[-1].filename).relative_to(IMPL.parent)}:{ours[-1].lineno}" if ours else ""
    return f"{type(error).__name__}: {gist}{place}"


def example(error):
    notes = [" ".join(note.split()) for note in getattr(error, "__notes__", [])]
    return [note for note in notes if "example:" in note or "test case:" in note][:1]


def cause(items):
    """What `check` says of the smallest subject that failed."""
    modules = [sample(item.callspec.params["subject"]).module for item in items]
    report = transformer_spec.check(min(modules, key=lambda module: len(list(module.modules()))))
    if report.verdict == "deviates":
        return str(report)
    return f"`check` names no fault in {report.name} (verdict: {report.verdict}). Go by the statements above."

"""The way in from a user's own pytest file."""

import functools
from collections.abc import Callable
from typing import Any

import pytest

from . import runner
from .commands.build import build
from .reports.report import Report
from .reports.wording import visible

VERDICT = "verdict"


def as_tests(module: object, **hints: Any) -> Callable[[str], None]:
    """One test for each clause, and one for the verdict: `test_attention = as_tests(lambda: Attention(64, 4))`.

    `module` is an instance, a class, a factory or a table function, and `hints` are those of `check`. It is built and
    checked when the first test runs, once in each process.
    """

    @functools.cache
    def result() -> Report | BaseException:
        try:
            return runner.check(build(module, hints).module, **hints)
        except (Exception, SystemExit) as error:  # kept, or every test would try again
            return error

    @pytest.mark.parametrize("clause", [VERDICT, *(clause.id for clause in runner.clauses())])
    def test(clause: str) -> None:
        __tracebackhide__ = True
        report = result()
        if isinstance(report, BaseException):
            if clause == VERDICT:
                raise report
            pytest.fail(f"The check did not run: {visible(repr(report))}", pytrace=False)
        if clause != VERDICT:
            _judge(report, clause)
        elif not report:  # an unchecked module fails no clause, and some faults do not either
            pytest.fail(str(report), pytrace=False)

    return test


def _judge(report: Report, clause: str) -> None:
    __tracebackhide__ = True
    outcome = next(outcome for outcome in report.clauses if outcome.id == clause)
    if outcome.status == "not run":
        pytest.skip(visible(outcome.detail))
    if outcome.status == "failed":
        faults = [f"{each.id}: {each.summary}" for each in report.findings if each.severity == "fault"]
        meant = [each.id for each in report.findings if each.severity == "variant"]
        if meant and not faults:
            pytest.xfail(f"a variant: {', '.join(meant)}")
        pytest.fail("\n".join(map(visible, [outcome.statement, *outcome.detail.splitlines(), *faults])), pytrace=False)

"""The way in from a user's own pytest file."""

import functools
import os
from collections.abc import Callable
from typing import Any

import pytest

from . import api, runner
from .reports import terminal
from .reports.data import ACCEPTED, Data, faults, own, worst
from .reports.wording import visible
from .targets.build import build
from .targets.checking import TIMEOUT, Run, check_target, held_to

VERDICT = "verdict"
STATUSES = "failed", "passed", "not run"  # worst first


def as_tests(
    module: object, *, timeout: float | None = None, like: str | None = None, **hints: Any
) -> Callable[[str], None]:
    """One test for each clause, and one for the verdict: `test_attention = as_tests(lambda: Attention(64, 4))`.

    `module` is an instance, a class, a factory or a function, and `hints` are those of `check`. It is built and checked
    when the first test runs, once in each process. A target of the command, such as "submission.py", is checked in a
    process of its own, and takes the command's `timeout` and `like`.
    """
    target = os.fspath(module) if isinstance(module, str | os.PathLike) else None
    _refuse_what_cannot_work(target, timeout, like, hints)

    @functools.cache
    def result() -> list[Data] | BaseException:
        try:
            if target is None:
                return [api.check(build(module, hints).module, **hints).to_dict()]
            run = Run(hints, timeout or TIMEOUT)
            return check_target(target, held_to(os.fspath(like), run) if like else run)
        except (Exception, SystemExit) as error:  # kept, or every test would try again
            return error

    @pytest.mark.parametrize("clause", [VERDICT, *(clause.id for clause in runner.clauses())])
    def test(clause: str) -> None:
        __tracebackhide__ = True
        reports = result()
        if isinstance(reports, BaseException):
            if clause == VERDICT:
                raise reports
            pytest.fail(f"The check did not run: {visible(repr(reports))}", pytrace=False)
        if clause != VERDICT:
            _judge(reports, clause)
        elif worst(reports) not in ACCEPTED:  # an unchecked module fails no clause, and some faults do not either
            pytest.fail(terminal.reports(reports).plain, pytrace=False)

    return test


def _refuse_what_cannot_work(target: str | None, timeout: float | None, like: str | None, hints: Data) -> None:
    if target is None and (timeout is not None or like):
        raise TypeError('timeout and like need a target such as "model.py:Attention", which gets a process of its own')
    if timeout is not None and not 0 < timeout <= 10**6:
        raise ValueError(f"timeout is {timeout!r}, expected seconds between 0 and 1,000,000")
    if target is not None and (functions := [name for name, hint in hints.items() if callable(hint)]):
        raise TypeError(f"{functions[0]} is a function, and cannot reach the process in which {target} is checked")


def _judge(reports: list[Data], clause: str) -> None:
    """By the module on which the clause fared worst."""
    __tracebackhide__ = True
    found = [(outcome, report) for report in reports for outcome in report["clauses"] if outcome["id"] == clause]
    errors = [line for report in own(reports) for line in (report.get("error") or "").splitlines()]
    if all(outcome["status"] == "not run" for outcome, _ in found) and (errors or not found):
        pytest.fail("\n".join(map(visible, ["The check did not run.", *errors])), pytrace=False)
    outcome, report = min(found, key=lambda pair: (STATUSES.index(pair[0]["status"]), pair[1]["verdict"] != "deviates"))
    if outcome["status"] == "not run":
        pytest.skip(visible(outcome["detail"]))
    if outcome["status"] == "failed":
        named = [f"{each['id']}: {each['summary']}" for each in faults(report)]
        meant = [each["id"] for each in report["findings"] if each["severity"] == "variant"]
        if meant and not named:
            pytest.xfail(f"a variant: {', '.join(meant)}")
        lines = [outcome["statement"], *outcome["detail"].splitlines(), *named]
        pytest.fail("\n".join(map(visible, lines)), pytrace=False)

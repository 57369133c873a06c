"""`as_tests`: a user's own test file gets one test for each clause, and one for the verdict."""

import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from commands.support import ATTENTION, HEAD, UNSCALED, module
from page import samples
from torch import nn

from transformer_spec import as_tests, runner


@pytest.fixture
def outcomes(monkeypatch):
    """Runs the tests for a report made by hand, and gives each one's ending and message."""

    def outcomes(report, module=nn.Identity):
        calls, found = [], {}
        monkeypatch.setattr(runner, "clauses", lambda: [SimpleNamespace(id=each.id) for each in report.clauses])
        monkeypatch.setattr(runner, "check", lambda module, **hints: calls.append(hints) or report)
        test = as_tests(module, heads=2)
        assert not calls, "collection must not check"
        for id in test.pytestmark[0].args[1]:
            try:
                found[id] = "Passed", test(id)
            except BaseException as ending:
                found[id] = type(ending).__name__, str(ending)
        assert [each["heads"] for each in calls] in ([2], [])
        return found

    return outcomes


def endings(found):
    return [ending for ending, _ in found.values()]


def test_each_clause_ends_as_it_did_in_the_report(outcomes):
    found = outcomes(samples.deviating())
    assert endings(found) == ["Failed", "Failed", "Passed", "Skipped"]
    assert found["verdict"][1] == str(samples.deviating())
    assert "differs by 0.43\nattention.scale: Scores are divided" in found["attention.formula"][1]
    assert found["positions.formula"][1] == "it needs a sinusoidal table"


def test_an_unchecked_module_is_not_green(outcomes):
    assert endings(outcomes(samples.unchecked())) == ["Failed", "Skipped", "Skipped", "Skipped"]


def test_a_fault_that_breaks_no_clause_is_not_green(outcomes):
    report = samples.deviating()
    del report.clauses[0]
    assert endings(outcomes(report)) == ["Failed", "Passed", "Skipped"]


def test_a_clause_that_an_allowed_fault_breaks_is_an_expected_failure(outcomes):
    assert endings(outcomes(samples.deviating("variant"))) == ["Passed", "XFailed", "Passed", "Skipped"]


def test_a_factory_that_fails_is_called_once_and_fails_every_test(outcomes):
    calls = []
    found = outcomes(samples.conforming(), lambda: calls.append(1) or 1 / 0)
    assert endings(found) == ["ZeroDivisionError", "Failed", "Failed"] and calls == [1]


def ending_of(test, id):
    try:
        test(id)
    except BaseException as ending:
        return f"{type(ending).__name__}: {ending}"


def test_a_target_is_checked_in_a_process_of_its_own(write):
    good, bad = (as_tests(write(f"{name}.py", HEAD + text)) for name, text in [("good", ATTENTION), ("bad", UNSCALED)])
    assert [ending_of(good, id) for id in ("verdict", "attention.scale")] == [None, None]
    assert all("attention.scale" in ending_of(bad, id) for id in ("verdict", "attention.scale"))


@pytest.mark.parametrize(("line", "said"), [("import os; os._exit(0)", "code 0"), ("while True: pass", "work.py:1")])
def test_an_autograder_survives_any_submission(write, line, said):
    test = as_tests(f"{write('work.py', line)}:Attention", timeout=2)
    for id in "verdict", "attention.scale":
        assert ending_of(test, id).startswith("Failed") and said in ending_of(test, id)


def test_a_target_can_be_held_to_a_solution(write, checked):
    test = as_tests(write("work.py", HEAD + ATTENTION), like=write("solution.py", HEAD + ATTENTION + module("Block")))
    assert "It lacks Block." in ending_of(test, "verdict")


@pytest.mark.parametrize(
    ("target", "options"), [(nn.Identity, {"timeout": 5}), ("a.py", {"timeout": 0}), ("a.py", {"call": print})]
)
def test_options_that_cannot_work_are_refused_at_once(target, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        as_tests(target, **options)


def test_xdist_spreads_a_users_file(tmp_path):
    source = """
import os, torch
from transformer_spec import as_tests

def attention():
    open(f"built-{os.environ['PYTEST_XDIST_WORKER']}", "x").close()  # fails the second time
    return torch.nn.MultiheadAttention(8, 2)

test_attention = as_tests(attention)
"""
    (tmp_path / "test_mine.py").write_text(source, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", "-n2", "--junitxml=out.xml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stdout
    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")}
    assert set(cases) == {f"test_attention[{id}]" for id in ("verdict", *(each.id for each in runner.clauses()))}
    assert cases["test_attention[attention.scale]"].find("skipped") is None
    assert cases["test_attention[positions.formula]"].find("skipped") is not None
    assert len(list(tmp_path.glob("built-*"))) == 2

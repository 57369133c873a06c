"""The regression gate, for the project in the current folder. Every step runs, and a summary says which failed."""

import argparse
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import coverage

SPECIFICATION = Path("docs/specification.md")


@dataclass(frozen=True)
class Step:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Run:
    name: str
    clause: str | None
    outcome: str  # passed, or JUnit's failure, error or skipped
    message: str


def succeeds(*arguments):
    sys.stdout.flush()
    return subprocess.run([sys.executable, "-m", *arguments]).returncode == 0


def lint():
    passed = [succeeds("ruff", "check"), succeeds("ruff", "format", "--check")]
    return Step("lint", all(passed), "ruff check, ruff format")


def types():
    return Step("types", succeeds("mypy"), "mypy")


def pytest(name, *arguments):
    """The step and its runs, under coverage."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        passed = succeeds("pytest", "-q", "-n=auto", "--cov", "--cov-report=", f"--junitxml={report}", *arguments)
        runs = [read_run(case) for case in ElementTree.parse(report).iter("testcase")] if report.exists() else []
    return Step(name, passed, tally(runs)), runs


def read_run(case):
    clause = case.find("properties/property[@name='clause']")
    problem = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
    outcome, message = ("passed", "") if problem is None else (problem.tag, problem.get("message", ""))
    return Run(case.get("name"), None if clause is None else clause.get("value"), outcome, message.split("\n")[0])


def tally(runs):
    words = {"passed": "passed", "failure": "failed", "error": "in error", "skipped": "skipped"}
    outcomes = [run.outcome for run in runs]
    return ", ".join(f"{outcomes.count(key)} {word}" for key, word in words.items() if key in outcomes) or "none ran"


def every_clause_ran(runs):
    """The published specification is the record of which clauses there must be."""
    text = SPECIFICATION.read_text(encoding="utf-8") if SPECIFICATION.exists() else ""
    promised = set(re.findall(r"^\| `([a-z0-9-]+\.[^`]+)` \|", text, re.MULTILINE))
    if not promised:
        return Step("none missing", False, f"{SPECIFICATION} lists no clause")
    problems = [f"{id} has vanished" for id in sorted(promised - {run.clause for run in runs})]
    problems += sorted({f"{run.clause or run.name} was skipped" for run in runs if run.outcome == "skipped"})
    shown = "; ".join(problems[:3]) + (f"; and {len(problems) - 3} more" if len(problems) > 3 else "")
    return Step("none missing", not problems, shown or f"all {len(promised)} published clauses ran")


def goldens(runs):
    runs = [run for run in runs if (run.clause or "").startswith("golden.")]
    problems = [run.message for run in runs if run.outcome != "passed"]
    return Step("goldens", bool(runs) and not problems, problems[0] if problems else tally(runs))


def covered(name, floor, files):
    """Branch coverage of some files, by the tests that have run so far."""
    measured = coverage.Coverage()
    measured.load()
    files = [str(file) for file in files]
    try:
        percent = measured.report(files)
    except coverage.CoverageException as error:
        return Step(name, False, str(error))
    return Step(name, percent >= floor, f"{percent:.2f}% of lines and branches, floor {floor}%")


def model_code():
    return sorted(Path("impl").glob("*.py"))


def clause_steps():
    step, runs = pytest("clauses", "spec", "conformance")
    return [step, every_clause_ran(runs), goldens(runs), covered("model coverage", 100, model_code())]


def test_steps():
    """After `clause_steps`, whose coverage they add to."""
    step, _ = pytest("tests", "tests", "--cov-append")
    rest = {*Path("impl").rglob("*.py"), *Path("harness").rglob("*.py")} - set(model_code())
    return [step, covered("other coverage", 95, sorted(rest))]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coverage", action="store_true", help="only the clauses and their coverage of the model code")
    if parser.parse_args().coverage:
        steps, shown = clause_steps(), model_code()
    else:
        steps, shown = [lint(), types(), *clause_steps(), *test_steps()], []
    written = [succeeds("coverage", form, *map(str, shown)) for form in ("html", "xml")]
    steps.append(Step("reports", all(written), "htmlcov/index.html, coverage.xml"))
    print()
    for step in steps:
        print(f"{'ok' if step.passed else 'FAILED':8}{step.name:16}{step.detail}")
    return int(not all(step.passed for step in steps))


if __name__ == "__main__":
    sys.exit(main())

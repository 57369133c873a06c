"""The gate that guards impl/, for the project in the current folder. Every step runs, and a summary ends it."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import coverage

SPECIFICATION = Path("docs/specification.md")
CLAUSES = "spec", "conformance", "tests/tutorial"
DRAWS = 8  # for each subject, where plain pytest draws 2
LINT_IMPORTS = "from importlinter.cli import lint_imports_command; lint_imports_command()"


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
    return subprocess.run([sys.executable, *arguments]).returncode == 0


def lint(*folders):
    passed = [succeeds("-m", "ruff", "check", *folders), succeeds("-m", "ruff", "format", "--check", *folders)]
    return Step("lint", all(passed), "ruff check, ruff format")


def types(*folders):
    return Step("types", succeeds("-m", "mypy", *folders), "mypy")


def imports():
    return Step("imports", succeeds("-c", LINT_IMPORTS), "lint-imports")


def pytest(name, *arguments):
    """The step and its runs, under coverage."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        passed = succeeds("-m", "pytest", "-q", "--cov-report=", f"--junitxml={report}", *arguments)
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
    held = {run.clause for run in runs if run.outcome == "passed"}
    skipped = [run for run in runs if run.outcome == "skipped"]
    # A clause may find that it does not apply to one subject, as long as it holds on another.
    unexcused = [run for run in skipped if not (run.message.startswith("not run:") and run.clause in held)]
    problems += sorted({f"{run.clause or run.name} was skipped" for run in unexcused})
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
    return sorted(path for path in Path("impl").rglob("*.py") if "demo" not in path.parts)


def clause_steps(*measured):
    """In one process: a second worker would cost more in imports than it saves."""
    step, runs = pytest("clauses", *CLAUSES, *(f"--cov={folder}" for folder in measured))
    return [step, every_clause_ran(runs), goldens(runs), covered("model coverage", 100, model_code())]


def test_steps():
    """After `clause_steps`, whose coverage they add to."""
    del os.environ["TRANSFORMER_SPEC_DRAWS"]  # the catalogue runs the clauses hundreds of times
    step, _ = pytest("tests", "tests", "--ignore=tests/tutorial", "-n=auto", "--cov", "--cov-append")
    rest = {*Path("impl").rglob("*.py"), *Path("harness").rglob("*.py")} - set(model_code())
    return [step, covered("other coverage", 95, sorted(rest))]


def reports(files=()):
    written = [succeeds("-m", "coverage", form, *map(str, files)) for form in ("html", "xml")]
    return Step("reports", all(written), "htmlcov/index.html, coverage.xml")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument("--coverage", action="store_true", help="only the clauses and their coverage of the model code")
    scope.add_argument("--tests", action="store_true", help="also the harness, the commands and the tools")
    options = parser.parse_args()
    os.environ.setdefault("TRANSFORMER_SPEC_DRAWS", str(DRAWS))
    if options.coverage:
        steps = [*clause_steps("impl"), reports(model_code())]
    elif options.tests:
        steps = [lint(), types(), imports(), *clause_steps("impl", "harness"), *test_steps(), reports()]
    else:
        steps = [lint("impl", *CLAUSES), types("impl"), *clause_steps("impl")]
    print()
    for step in steps:
        print(f"{'ok' if step.passed else 'FAILED':8}{step.name:16}{step.detail}")
    return int(not all(step.passed for step in steps))


if __name__ == "__main__":
    sys.exit(main())

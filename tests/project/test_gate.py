"""Each guard of the gate goes red, shown on a miniature project so that the real suite need not run again."""

import subprocess
import sys
from pathlib import Path

import pytest

from tools import gate

CLAUSES = """\
from impl.model import sign


def test_sign(record_property):
    record_property("clause", "model.sign")
    assert sign(-2) == -1


def test_golden(record_property):
    record_property("clause", "golden.sign")
    assert sign(2) == 1, "our code changed"
"""
SIGN = "def sign(x: int) -> int:\n    if x < 0:\n        return -1\n    return 1\n"
PROJECT = {
    "pyproject.toml": """\
[tool.coverage.run]
branch = true
source = ["impl", "harness"]
[tool.mypy]
strict = true
files = ["impl", "harness"]
[tool.ruff.lint]
select = ["F"]
[tool.importlinter]
root_packages = ["impl", "harness"]
[[tool.importlinter.contracts]]
name = "The harness never imports the model"
type = "forbidden"
source_modules = ["harness"]
forbidden_modules = ["impl"]
""",
    "docs/specification.md": "| `model.sign` | ... |\n| `golden.sign` | ... |\n",
    "impl/__init__.py": "",
    "impl/model.py": SIGN,
    "tests/tutorial/__init__.py": "",
    "harness/__init__.py": "def one() -> int:\n    return 1\n",
    "spec/test_clauses.py": CLAUSES,
    "conformance/__init__.py": "",
    "tests/test_harness.py": "from harness import one\n\n\ndef test_one():\n    assert one() == 1\n",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    # Workers and other plugins would only slow these tiny runs down.
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "0")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p xdist -p pytest_cov -o junit_family=xunit1")
    return tmp_path


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def run(*options):
    """The exit code, the failed steps of the summary with their details, and all that was printed."""
    done = subprocess.run([sys.executable, gate.__file__, *options], capture_output=True, text=True)
    summary = done.stdout.rpartition("\n\n")[2].splitlines()
    return done.returncode, {row[8:24].strip(): row[24:] for row in summary if row.startswith("FAILED")}, done.stdout


def test_a_sound_project_passes_and_keeps_pytests_closing_lines(project):
    code, failed, printed = run("--tests")
    assert (code, failed) == (0, {}), printed
    assert "2 passed in" in printed and "1 passed in" in printed
    assert (project / "htmlcov/index.html").exists() and (project / "coverage.xml").exists()


def test_every_step_outside_the_clauses_reports_its_own_failure(project):
    edit("harness/__init__.py", "def one", "import impl\n\n\ndef untyped():\n    return 0\n\n\ndef one")
    edit("tests/test_harness.py", "== 1", "== 2")
    code, failed, _ = run("--tests")
    assert code == 1
    assert failed.keys() == {"lint", "types", "imports", "tests", "other coverage"}
    assert run()[:2] == (0, {}), "the gate alone guards only impl/"


def test_the_gate_holds_every_folder_of_the_model_to_lint_types_and_coverage(project):
    (project / "impl/newer").mkdir()
    (project / "impl/newer/__init__.py").write_text("import os\n\n\ndef untyped():\n    return 0\n")
    code, failed, _ = run()
    assert (code, failed.keys()) == (1, {"lint", "types", "model coverage"})


def test_a_clause_that_does_not_apply_to_one_subject_must_hold_on_another(project):
    others = [gate.Run("b", "golden.sign", "passed", ""), gate.Run("c", "model.sign", "skipped", "not run: no reason")]
    assert not gate.every_clause_ran(others).passed
    assert gate.every_clause_ran([*others, gate.Run("a", "model.sign", "passed", "")]).passed


def test_unformatted_code_fails(project):
    edit("tests/test_harness.py", "== 1", "==1")
    assert not gate.lint().passed


def test_model_code_covered_only_by_tests_outside_the_clauses_fails(project):
    edit("impl/model.py", "    return 1", "    if x == 0:\n        return 0\n    return 1")
    edit("tests/test_harness.py", "import one", "import one\nfrom impl.model import sign")
    edit("tests/test_harness.py", "one() == 1", "one() == 1 + sign(0)")
    code, failed, _ = run("--tests")
    assert (code, failed.keys()) == (1, {"model coverage"})


@pytest.mark.parametrize(
    "name, old, new, step, detail",
    [
        ("spec/test_clauses.py", "== -1", "== 0", "clauses", "1 passed, 1 failed"),
        ("spec/test_clauses.py", "def test_sign", "def sign_test", "none missing", "model.sign has vanished"),
        ("spec/test_clauses.py", "== -1", "== -1; __import__('pytest').skip()", "none missing", "sign was skipped"),
        ("spec/test_clauses.py", "== -1", "== -1; __import__('pytest').xfail()", "none missing", "sign was skipped"),
        ("docs/specification.md", "`", "", "none missing", "lists no clause"),
        ("impl/model.py", "return 1", "return 2", "goldens", "our code changed"),
        ("spec/test_clauses.py", "golden.sign", "other.sign", "goldens", "none ran"),
    ],
)
def test_each_guard_on_the_clauses_goes_red(project, name, old, new, step, detail):
    edit(name, old, new)
    code, failed, _ = run("--coverage")
    assert code == 1
    assert detail in failed[step]

"""What the root conftest.py and pyproject.toml promise about a checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
CLAUSES = '''
import pytest
from transformer_spec.core.clause import clause

@clause("mask.good", source="s")
@pytest.mark.parametrize("n", [1, 2, 3])
def test_good(n, request):
    """This one is true."""
    assert request.config.getoption("device") == "cpu:0"

@clause("mask.bad", source="s")
@pytest.mark.parametrize("n", [1, 2])
def test_bad(n):
    """This one is half true."""
    assert n == 1

@clause("mask.skipped", source="s")
def test_skipped():
    """Nobody knows."""
    pytest.skip()
'''
LONG_ROWS = '''
from transformer_spec.core.clause import clause

@clause("positions.short", source="s", kinds=("positional",))
def test_short(subject, case):
    """No row is long."""
    assert case.sizes.length < 7
'''
UNSCALED = """
import inspect
from transformer_spec.impl import attention

source = inspect.getsource(attention).replace("(q * scale)", "q")
changed = dict(vars(attention))
exec(compile(source, attention.__file__, "exec"), changed)
attention.attend = changed["attend"]
"""


def pytest_in(folder, *arguments):
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_a_checkout_refuses_to_test_another_copy(tmp_path):
    for name in ("conftest.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("impl", "spec", "tests/tools"):
        shutil.copytree(ROOT / name, tmp_path / name)
    code, printed = pytest_in(tmp_path, "spec")
    assert code == 4
    assert "not from this checkout. Run `pip install -e .`" in printed and "passed" not in printed


def test_verbose_output_states_each_clause_once_with_its_outcome(tmp_path):
    (tmp_path / "test_clauses.py").write_text(CLAUSES)
    options = "-p", "conftest", "-c", "pyproject.toml", "--confcutdir", tmp_path, "--device", "cpu:0"
    _, printed = pytest_in(ROOT, *options, "-v", "--tb=no", tmp_path)
    assert "holds    mask.good (3/3)" in printed and printed.count("This one is true.") == 1
    assert "FAILED   mask.bad (1/2)" in printed
    assert "NOT RUN  mask.skipped (0/1)" in printed


def test_a_clause_is_selected_by_its_id():
    code, printed = pytest_in(ROOT, "spec/test_attention.py", "-k", "attention.scale", "-v")
    assert code == 0
    assert "holds    attention.scale (2/2)" in printed and "2 passed" in printed


def test_a_red_run_states_the_clauses_and_then_the_cause_once(tmp_path):
    (tmp_path / "unscaled.py").write_text(UNSCALED)
    plugin = "-o", f"pythonpath=tests {tmp_path}", "-p", "unscaled"
    code, printed = pytest_in(ROOT, *plugin, "spec/test_attention.py", "spec/test_layers.py")
    failed, cause = printed.partition("clauses that fail")[2].split("the cause")
    assert code == 1
    assert re.findall(r"^[\w.-]+$", failed, re.MULTILINE) == ["attention.formula", "attention.scale", "layer.formula"]
    assert cause.count("Scores are not scaled") == 1 and "At impl/attention.py:" in cause
    assert "tensor(" not in printed and len(printed.splitlines()) < 50


def test_an_unusable_device_is_a_usage_error():
    code, printed = pytest_in(ROOT, "spec/test_positions.py", "--device", "abacus")
    assert code == 4
    assert "--device abacus cannot be used" in printed


def test_every_source_folder_is_shipped():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]
    packages = {
        ".".join([package, *file.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for file in (ROOT / folder).rglob("*.py")
    }
    assert packages == set(settings["packages"])


def test_a_fault_that_no_explicit_example_shows_is_drawn_shrunk_and_printed(tmp_path):
    (tmp_path / "conftest.py").write_text("from transformer_spec.spec.hooks import *")
    (tmp_path / "test_drawn.py").write_text(LONG_ROWS)
    environment = os.environ | {"TRANSFORMER_SPEC_DRAWS": "20"}
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=environment, capture_output=True)
    assert done.returncode == 1 and b"Sizes(1,7,1)" in re.sub(rb"\s|\w+=", b"", done.stdout)

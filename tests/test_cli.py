"""The `transformer-spec` command. Most tests run its worker in this process, on reports made by hand."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from page import samples
from typer.testing import CliRunner

from transformer_spec import runner
from transformer_spec.cli import app
from transformer_spec.commands import checking
from transformer_spec.commands.isolation import Stopped
from transformer_spec.judging.causes import all_causes

MODELS = """
from torch import nn
class Good(nn.Module):
    sample = "conforming"
    def __init__(self, d_model):
        super().__init__()
        self.parts = nn.ModuleList([Helper(), Odd(0)])
class Bad(nn.Module): sample = "deviating"
class Helper(nn.Module): sample = "unchecked"
class Odd(nn.Module):
    def __init__(self, config): super().__init__()
"""
COMMAND = [sys.executable, "-c", "from transformer_spec.cli import app; app()"]


def invoke(*arguments, **options):
    return CliRunner(**options).invoke(app, arguments, catch_exceptions=False)


@pytest.fixture
def hints(tmp_path, monkeypatch):
    """The hints of every check made in a folder with net.py. A class called Fatal stops its worker."""
    seen = []

    def check(module, **hints):
        seen.append(hints)
        return getattr(samples, getattr(module, "sample", "unchecked"))()

    def inline(job, *arguments, timeout):
        for message in pkgutil.resolve_name(job)(*arguments):
            if message.get("name") == "Fatal":
                raise Stopped(f"It did not finish within {timeout} s.")
            yield json.loads(json.dumps(message))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(runner, "check", check)
    monkeypatch.setattr(checking, "isolated", inline)
    Path("net.py").write_text(MODELS, encoding="utf-8")
    return seen


@pytest.mark.parametrize(
    ("names", "code"),
    [("Good", 0), ("Bad", 1), ("Helper", 2), ("Odd", 2), ("Gone", 2), ("Good Helper", 2), ("Gone Bad Good", 1)],
)
def test_the_exit_code_is_the_worst_verdicts(hints, names, code):
    assert invoke("check", *(f"net.py:{name}" for name in names.split())).exit_code == code


def test_piped_text_is_plain_and_says_how_the_class_was_built(hints):
    text = invoke("check", "net.py:Good", "-v").stdout
    assert text.startswith("net.py:Good conforms to") and "\x1b" not in text
    assert "Built as: Good(d_model=56)" in text and "mask.padding-is-invisible" in text


def test_a_terminal_gets_colours_but_none_from_the_users_names(hints):
    Path("net.py").write_text(MODELS.replace("deviating", "hostile"), encoding="utf-8")
    text = invoke("check", "net.py:Bad", env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None}).stdout
    assert "\x1b[31m" in text and "\x1b[2J" not in text and "[bold red]" in text and ":smile:" in text


def test_names_survive_an_output_that_cannot_encode_them(hints):
    assert "\\u6ce8.py" in invoke("check", "注.py", charset="ascii").stdout


def test_flags_become_hints(hints):
    invoke(
        "check", "net.py:Bad", *["--kind", "model", "--heads", "8", "--pad-id", "0", "--allow", "a.b", "--allow", "c.d"]
    )
    assert hints == [{"kind": "model", "heads": 8, "pad_id": 0, "allow": ("a.b", "c.d")}]


def test_a_file_stands_for_its_classes(hints):
    result = invoke("check", "net.py")
    assert result.stdout.split("\n")[-7:] == [
        "4 modules (deviates: 1, conforms: 1, part: 2)",
        "",
        "  conforms   net.py:Good",
        "  deviates   net.py:Bad     attention.scale",
        "  part       net.py:Helper  checked only inside Attention",
        "  part       net.py:Odd     checked only inside Attention",
        "",
    ]


@pytest.mark.parametrize(("parts", "code"), [("Helper(), Odd(0)", 0), ("Helper()", 2), ("Odd(0)", 2)])
def test_a_helper_class_counts_unless_it_was_checked_inside_another(hints, parts, code):
    source = MODELS.replace("deviating", "conforming").replace("Helper(), Odd(0)", parts)
    Path("net.py").write_text(source, encoding="utf-8")
    assert invoke("check", "net.py").exit_code == code


def test_the_classes_after_one_that_stops_the_worker_are_checked(hints):
    source = MODELS.replace("class Bad", "class Fatal(nn.Module):\n  def __init__(self, x): pass\nclass Bad")
    Path("net.py").write_text(source, encoding="utf-8")
    reports = json.loads(invoke("check", "net.py", "--json", "--timeout", "7").stdout)["reports"]
    assert [(each["target"], each["verdict"], each["error"]) for each in reports[:3]] == [
        ("net.py:Good", "conforms", None),
        ("net.py:Fatal", "unchecked", "It did not finish within 7 s."),
        ("net.py:Bad", "deviates", None),
    ]
    assert len(reports) == 5


def test_json_has_one_shape_for_reports_and_errors(hints):
    Path("empty.py").touch()
    data = json.loads(invoke("check", "net.py:Bad", "empty.py", "--json").stdout)
    bad, empty = data.pop("reports")
    assert data == {"version": 1, "verdict": "deviates"}
    extra = {"target": "net.py:Bad", "built_as": None, "part_of": None, "error": None}
    assert bad == samples.deviating().to_dict() | extra
    assert empty.keys() == bad.keys() and "defines no nn.Module class" in empty["error"]


def test_a_function_that_cannot_be_read_may_be_a_factory(hints):
    assert "If it builds a module, write <lambda>(config=...)" in invoke("check", "net.py:lambda config: 0").stdout


@pytest.mark.parametrize(
    ("error", "said"),
    [(ValueError("heads is 5"), "Error: heads is 5"), (SystemExit(0), "The check stopped with SystemExit: 0")],
)
def test_an_error_inside_check_is_reported(hints, monkeypatch, error, said):
    def check(module, **hints):
        raise error

    monkeypatch.setattr(runner, "check", check)
    result = invoke("check", "net.py:Bad")
    assert result.exit_code == 2 and said in result.stdout


def test_the_page_holds_every_target(hints):
    assert invoke("check", "net.py", "gone.py", "--html", "out.html").exit_code == 1
    page = Path("out.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3 and "net.py:Good conforms" in page and "There is no file gone.py." in page


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--html net.py", "ends in .html"),
        ("--html gone/a.html", "no folder gone"),
        ("--kind mlp", "mlp"),
        ("--heads 0", "heads"),
        ("--timeout 0", "timeout"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(hints, flags, said):
    result = invoke("check", "net.py", *flags.split())
    assert (result.exit_code, result.stdout, hints) == (2, "", []) and said in result.stderr
    assert Path("net.py").read_text(encoding="utf-8") == MODELS


def test_a_page_that_cannot_be_written_leaves_the_text(hints):
    Path("out.html").symlink_to("gone/out.html")
    result = invoke("check", "net.py:Good", "--html", "out.html")
    assert result.exit_code == 2 and "conforms" in result.stdout and "Cannot write out.html" in result.stderr


def test_explain_prints_a_clause_and_the_cause_that_shares_its_id():
    text = " ".join(invoke("explain", "attention.scale").stdout.split())
    clause = next(each for each in runner.clauses() if each.id == "attention.scale")
    for part in clause.statement, clause.source, *(need.value for need in clause.needs), all_causes()[clause.id].fix:
        assert part in text


def test_explain_lists_every_id():
    listed = invoke("explain").stdout.split()
    assert {*all_causes(), *(each.id for each in runner.clauses(everything=True))} <= set(listed)


@pytest.mark.parametrize(
    ("id", "said"), [("norm.sampel-variance", "norm.sample-variance"), ("EPS", "norm.eps-outside-root"), ("?", "lists")]
)
def test_explain_suggests_near_ids(id, said):
    result = invoke("explain", id)
    assert result.exit_code == 2 and said in result.stderr


def test_the_version_is_printed():
    assert invoke("--version").stdout.startswith("transformer-spec 0.")


def test_help_does_not_import_torch():
    code = f"import sys; sys.modules['torch'] = None; {COMMAND[-1]}"
    result = subprocess.run([*COMMAND[:-1], code, "check", "--help"], capture_output=True, encoding="utf-8")
    assert result.returncode == 0 and "executed" in result.stdout


def test_real_targets_that_misbehave_do_not_spoil_the_rest(tmp_path):
    files = {
        "dies.py": "import os; os._exit(0)",
        "asks.py": "name = input()",
        "patches.py": "import torch; torch.nn.MultiheadAttention = None; exit()",
        "prints.py": "import argparse, os; argparse.ArgumentParser().parse_args(); print('{'); os.write(1, b'noise')",
    }
    for name, source in files.items():
        (tmp_path / name).write_text(source, encoding="utf-8")
    command = [*COMMAND, "check", "--json", *list(files)[:3], "prints.py:nn.MultiheadAttention(8, 2)"]
    result = subprocess.run(command, cwd=tmp_path, input="Ada\n", capture_output=True, encoding="utf-8")
    dies, asks, exits, prints = json.loads(result.stdout)["reports"]
    assert "exited with code 0" in dies["error"] and "EOFError" in asks["error"] and "patches.py:1" in exits["error"]
    assert prints["verdict"] == "conforms" and "noise" in result.stderr and result.returncode == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(files)

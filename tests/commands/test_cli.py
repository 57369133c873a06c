"""The `transformer-spec` command. Most tests run its worker in this process, on reports made by hand."""

import json
import subprocess
from pathlib import Path

import pytest
from commands.support import COMMAND, invoke, reports
from page import samples

from transformer_spec import runner
from transformer_spec.judging.causes import all_causes
from transformer_spec.targets import checking

MODELS = """
from torch import nn
class Good(nn.Module):
    def __init__(self, d_model):
        super().__init__()
        self.parts = nn.ModuleList([Helper(), Odd(0)])
class Bad(nn.Module): sample = "deviating"
class Helper(nn.Module): sample = "unchecked"
class Odd(nn.Module):
    def __init__(self, config): super().__init__()
"""


@pytest.fixture(autouse=True)
def net(write):
    write("net.py", MODELS)


@pytest.mark.parametrize(
    ("names", "code"),
    [("Good", 0), ("Bad", 1), ("Helper", 2), ("Odd", 2), ("Gone", 2), ("Good Helper", 2), ("Gone Bad Good", 1)],
)
def test_the_exit_code_is_the_worst_verdicts(checked, names, code):
    assert invoke("check", *(f"net.py:{name}" for name in names.split())).exit_code == code


def test_piped_text_is_plain_and_says_how_the_class_was_built(checked):
    text = invoke("check", "net.py:Good", "-v").stdout
    assert text.startswith("net.py:Good conforms to") and "\x1b" not in text
    assert "Built as: Good(d_model=56)" in text and "mask.padding-is-invisible" in text


def test_a_terminal_gets_colours_but_none_from_the_users_names(checked):
    Path("net.py").write_text(MODELS.replace("deviating", "hostile"), encoding="utf-8")
    text = invoke("check", "net.py:Bad", env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None}).stdout
    assert "\x1b[31m" in text and "\x1b[2J" not in text and "[bold red]" in text and ":smile:" in text


def test_names_survive_an_output_that_cannot_encode_them(checked):
    assert "\\u6ce8.py" in invoke("check", "注.py", charset="ascii").stdout


def test_flags_become_hints(checked):
    invoke(
        "check", "net.py:Bad", *["--kind", "model", "--heads", "8", "--pad-id", "0", "--allow", "a.b", "--allow", "c.d"]
    )
    assert [hints for _, hints in checked] == [{"kind": "model", "heads": 8, "pad_id": 0, "allow": ("a.b", "c.d")}]


def test_a_file_stands_for_its_classes(checked):
    text = invoke("check", "net.py").stdout
    assert "Its parts: Helper, Odd" in text
    assert text.split("\n")[-5:] == [
        "2 modules (deviates: 1, conforms: 1)",
        "",
        "  conforms   net.py:Good",
        "  deviates   net.py:Bad   attention.scale",
        "",
    ]


def test_what_stops_the_worker_is_named_and_the_next_target_is_checked(checked, write):
    found = reports(write("fatal.py", MODELS.replace("Good", "Fatal")), "net.py:Bad", "--timeout", "7")
    assert [(each["target"], each["verdict"], each["error"]) for each in found] == [
        ("fatal.py:Fatal", "unchecked", "It did not finish within 7 s."),
        ("net.py:Bad", "deviates", None),
    ]


def test_a_hook_can_pass_over_files_without_a_model(checked, write):
    files = write("empty.py", ""), write("loss.py", "from torch import nn\nclass Loss(nn.Module): sample = 'unchecked'")
    result = invoke("check", "--models-only", *files)
    assert (result.exit_code, result.stdout) == (0, "")
    assert [invoke("check", "--models-only", *files, other).exit_code for other in ("net.py", "gone.py")] == [1, 2]


def test_a_failure_of_ours_is_not_a_verdict(monkeypatch):
    monkeypatch.setattr(checking, "check_target", lambda *_: 1 / 0)
    result = invoke("check", "net.py")
    assert result.exit_code == 2 and "ZeroDivisionError" in result.stderr and "itself failed" in result.stderr


def test_a_closed_pipe_is_not_a_verdict():
    with subprocess.Popen([*COMMAND, "check", "gone.py"], stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 2


def test_json_has_one_shape_for_reports_and_errors(checked):
    Path("empty.py").touch()
    data = json.loads(invoke("check", "net.py:Bad", "empty.py", "--json").stdout)
    bad, empty = data.pop("reports")
    assert data == {"version": 1, "verdict": "deviates"}
    extra = {"target": "net.py:Bad", "built_as": None, "part_of": None, "error": None}
    extra |= {"submission": "net.py:Bad", "parts": [], "skipped": False, "design": {}}
    assert bad == samples.deviating().to_dict() | extra
    assert empty.keys() == bad.keys() and "defines no nn.Module class" in empty["error"]


def test_a_function_that_cannot_be_read_may_be_a_factory(checked, write):
    write("net.py", "def make(config): pass\nmake.sample = 'unchecked'")
    assert "If it builds a module, write make(config=...)" in invoke("check", "net.py:make").stdout


@pytest.mark.parametrize(
    ("error", "said"),
    [(ValueError("heads is 5"), "Error: heads is 5"), (SystemExit(0), "The check stopped with SystemExit: 0")],
)
def test_an_error_inside_check_is_reported(checked, monkeypatch, error, said):
    def check(module, **hints):
        raise error

    monkeypatch.setattr(runner, "check", check)
    result = invoke("check", "net.py:Bad")
    assert result.exit_code == 2 and said in result.stdout


def test_the_page_holds_every_target(checked):
    assert invoke("check", "net.py", "gone.py", "--html", "out.html").exit_code == 1
    page = Path("out.html").read_text(encoding="utf-8")
    assert page.count("<img") == 3 and "net.py:Good conforms" in page and "There is no file gone.py." in page


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--html net.py", "ends in .html"),
        ("--html gone/a.html", "no folder gone"),
        ("--csv net.py", "ends in .csv"),
        ("--feedback net.py/pages", "Cannot write"),
        ("--jobs 0", "jobs"),
        ("--kind mlp", "mlp"),
        ("--heads 0", "heads"),
        ("--timeout 0", "timeout"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(checked, flags, said):
    result = invoke("check", "net.py", *flags.split())
    assert (result.exit_code, result.stdout, checked) == (2, "", []) and said in result.stderr
    assert Path("net.py").read_text(encoding="utf-8") == MODELS


def test_a_page_that_cannot_be_written_leaves_the_text(checked):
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

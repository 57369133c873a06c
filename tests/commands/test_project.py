"""A team's settings: pyproject.toml, waivers on a line, and the formats for tools."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands.support import ATTENTION, HEAD, UNSCALED, invoke, reports
from page.samples import hostile

from transformer_spec.reports.data import listed
from transformer_spec.reports.formats import FORMATS

TABLE = "[tool.transformer-spec]\n"
WAIVED = UNSCALED.replace("k.mT", "k.mT  # transformer-spec: allow norm.other, attention.scale")
BOTH = """
def layer(kind):
    return plain.Layer(kind(plain.D, 2))


both = nn.Sequential(layer(Attention), layer(Other))
"""


def test_the_targets_and_their_hints_come_from_the_nearest_pyproject(write, checked, monkeypatch):
    write("src/a.py", HEAD + ATTENTION), write("b.py", HEAD + ATTENTION), write("src/pyproject.toml", "[tool.ruff]")
    hints = '[tool.transformer-spec.hints."./b.py:Attention"]\nheads = 2\npad-id = 0\nallow = ["norm.x"]\n'
    write(
        "pyproject.toml", f'\ufeff{TABLE}targets = ["src/a.py", "b.py:Attention"]\nallow = ["attention.scale"]\n{hints}'
    )
    monkeypatch.chdir("src")
    assert [each["target"] for each in reports()] == ["a.py:Attention", os.path.join("..", "b.py:Attention")]
    expected = [(None, None, ("attention.scale",)), (2, 0, ("attention.scale", "norm.x"))]
    assert [(given["heads"], given["pad_id"], given["allow"]) for _, given in checked] == expected
    reports("../b.py:Attention", "--heads", "4")
    assert len(checked) == 3 and (checked[-1][1]["heads"], checked[-1][1]["pad_id"]) == (4, 0)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "Name a target"),
        (f"{TABLE}target = []", "unknown key 'target'"),
        (f"{TABLE}targets = 'a.py'", "targets is 'a.py', expected a list"),
        (f"{TABLE}timeout = true", "timeout is True"),
        (f"{TABLE}hints = {{ 'a.py' = {{ head = 2 }} }}", "unknown key 'head'"),
        (f"{TABLE}hints = {{ heads = 2 }}", "expected a table"),
        (f"{TABLE}targets = [", "cannot be read"),
    ],
)
def test_bad_settings_are_named(write, text, said):
    write("pyproject.toml", text)
    result = invoke("check")
    assert result.exit_code == 2 and said in result.stderr


def test_a_waiver_covers_only_its_own_line(write, inline):
    (report,) = reports(write("one.py", HEAD + WAIVED))
    assert report["verdict"] == "variant"
    assert report["warnings"] == ["the waiver of norm.other at one.py:11 matches no finding"]
    write("two.py", HEAD + WAIVED + UNSCALED.replace("class Attention", "class Other") + "import plain\n" + BOTH)
    (report,) = reports("two.py:both")
    assert report["verdict"] == "deviates" and [each["line"] for each in report["findings"][0]["places"]] == [21]


def test_a_student_cannot_waive_a_fault(write, inline):
    assert invoke("check", write("work.py", HEAD + WAIVED), "--csv", "marks.csv").exit_code == 1


@pytest.fixture
def formatted(write, inline):
    write("a,b.py", HEAD + UNSCALED), write("sound.py", HEAD + ATTENTION), write("broken.py", "class (")

    def formatted(name):
        result = invoke("check", "--output-format", name, "a,b.py", "sound.py", "broken.py")
        assert result.exit_code == 1
        return result.stdout

    return formatted


def test_concise_and_github_have_a_line_for_each_finding(formatted):
    fault, error = formatted("concise").splitlines()
    assert fault == "a,b.py:11: attention.scale Scores are not scaled." and error.startswith("broken.py: unchecked.")
    fault, error = formatted("github").splitlines()
    assert fault.startswith("::error title=attention.scale,file=a%2Cb.py,line=11::") and error.startswith("::warning ")


def test_sarif_and_junit_hold_the_same_findings(formatted):
    (run,) = json.loads(formatted("sarif"))["runs"]
    place = {"artifactLocation": {"uri": "a%2Cb.py"}, "region": {"startLine": 11}}
    assert [each["ruleId"] for each in run["results"]] == [each["id"] for each in run["tool"]["driver"]["rules"]]
    assert (run["results"][0]["level"], run["results"][0]["locations"]) == ("error", [{"physicalLocation": place}])
    cases = ElementTree.fromstring(formatted("junit")).iter("testcase")
    assert [[child.tag for child in case] for case in cases] == [["failure"], [], ["error"]]


def test_users_text_stays_text():
    report = listed(hostile().to_dict(), "x\x00\n::error::<b>.py:Net")
    report["findings"][0]["summary"] = "100%0A\n::stop-commands::x \x1b[2J [a](b) </failure>"
    count = len(json.loads(FORMATS["sarif"]([report]))["runs"][0]["results"])
    for name in "concise", "github":
        text = FORMATS[name]([report])
        assert len(text.splitlines()) == count and "\x1b" not in text and not re.search("^::stop", text, re.MULTILINE)
    assert "100%250A" in FORMATS["github"]([report])
    assert "</failure>" in ElementTree.fromstring(FORMATS["junit"]([report])).find(".//failure").text


@pytest.mark.skipif(sys.platform == "win32", reason="it needs bash")
def test_the_action_annotates_and_runs_no_input_as_code(write):
    script = textwrap.dedent(
        (Path(__file__).parents[2] / "action.yml").read_text(encoding="utf-8").split("run: |\n")[1]
    )
    write("my model.py", HEAD + UNSCALED)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    inputs = {"COMMAND": "check", "ARGS": "'my model.py' '$(touch made)'", "PATH": path}
    result = subprocess.run(["bash", "-c", script], env=os.environ | inputs, capture_output=True, text=True)
    assert result.returncode == 1 and result.stdout.startswith("::error title=attention.scale,file=my model.py")
    assert not Path("made").exists()

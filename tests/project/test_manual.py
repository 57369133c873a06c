"""The examples in the README and the docs run, and print what the pages show."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from transformer_spec.cli import app
from transformer_spec.impl.demo.cli import app as demo

ROOT = Path(__file__).parents[2]
WITH_EXAMPLES = [
    "check",
    "ci",
    "commands",
    "kernels",
    "marking",
    "model",
    "modern",
    "porting",
    "refactor",
    "reports",
    "translate",
    "usage",
    "watch",
]
PAGES = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in WITH_EXAMPLES)]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    for folder in ("examples", "impl"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, capsys):
    for code in blocks(page, "python"):
        exec(code, {})
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            program, *arguments = shlex.split(command)
            if program == "python":
                capsys.readouterr()
                runpy.run_path(*arguments, run_name="__main__")
                printed = capsys.readouterr().out
            else:
                result = CliRunner().invoke({"transformer-spec": app, "transformer-demo": demo}[program], arguments)
                shows_a_fault = re.search(r" deviates | differs |Fix: |\.py:\d+: ", shown) and arguments[0] != "explain"
                assert result.exit_code == bool(shows_a_fault), result.output
                printed = result.output
            assert shown.strip() in printed


def test_both_examples_of_the_model_are_found():
    assert len(blocks(ROOT / "docs/model.md", "python")) == 2


@pytest.mark.parametrize("page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S))
    assert [link for link in links if not (page.parent / link).exists()] == []

"""Every causal model of transformers gets the verdict that docs/models.md gives it, with no hint."""

import re
from pathlib import Path

import pytest
from ecosystem import census

from transformer_spec import check

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (conforms|variant|deviates|unchecked) \| (.*?) \| (.*?) ?\|$", PAGE, re.MULTILINE)
CAUSE = re.compile(r"`([\w-]+\.[\w-]+)`")
PUBLISHED = {name: (verdict, {*CAUSE.findall(why)}) for verdict, names, why in ROWS for name in names.split(", ")}
NOT_OFFERED = {"openai-gpt": {"cache"}, "xlm": {"cache", "generate"}}


def test_the_page_lists_every_model():
    assert sorted(PUBLISHED) == census.names()


@pytest.mark.parametrize("name", census.names())
def test_a_model_gets_its_published_verdict(name):
    report = check(census.build(name))
    assert (report.verdict, {each.id for each in report.findings if each.severity == "fault"}) == PUBLISHED[name]
    untried = {use for use in ("cache", "generate", "loss") if not any(p.startswith(use) for p in report.reading)}
    assert not report or untried == NOT_OFFERED.get(name, set())

"""Models of other families get the verdict that docs/models.md gives them, with one valid call as their only hint."""

import re
from pathlib import Path

import pytest
from ecosystem import families

from transformer_spec import check

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (hf|timm|diffusers) \| (.*?) \| (.*?) ?\|$", PAGE, re.MULTILINE)
CAUSE = re.compile(r"`([\w-]+\.[\w-]+)`")
FAULTS = {f"{library}/{name}": {*CAUSE.findall(why)} for library, names, why in ROWS for name in names.split(", ")}


@pytest.mark.parametrize("name", FAULTS)
def test_a_model_gets_its_published_verdict(name):
    model, example = families.build(name)
    report = check(model, example=example)
    assert {each.id for each in report.findings if each.severity == "fault"} == FAULTS[name]
    assert bool(report) == (not FAULTS[name]), report

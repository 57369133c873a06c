"""A comparison as a page, with a plot of the error by layer and step."""

import math
from collections.abc import Iterator

from ..reports.data import Data
from ..reports.page import TEMPLATES
from .result import CAUSE, Result

STEPS = {"self": "self-attention", "cross": "cross-attention", "ff": "feed-forward"}
DECADES = 16


def page(result: Result) -> str:
    template = TEMPLATES.get_template("comparison.html")
    first = CAUSE, "Outputs", "Compared"
    return template.render(result=result.to_dict(), first=first, stacks=list(_stacks(result.steps)), bar=_bar)


def _stacks(steps: list[Data]) -> Iterator[Data]:
    for side in dict.fromkeys(step["side"] for step in steps):
        own = [step for step in steps if step["side"] == side]
        layers: dict[object, Data] = {}
        for step in own:
            layers.setdefault("outside" if step["layer"] is None else step["layer"], {})[_name(step)] = step
        yield {"name": side, "steps": [*dict.fromkeys(map(_name, own))], "layers": layers}


def _name(step: Data) -> str:
    return " ".join(STEPS.get(word, word) for word in step["step"].split("_"))


def _bar(error: float | None) -> int:
    """In percent."""
    return round(100 * min(max(1 + math.log10(error) / DECADES, 0), 1)) if error else 0

"""The examples in docs/model.md run, and their own assertions hold."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[1] / "docs/model.md"


def test_the_manuals_examples_hold():
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    assert len(examples) == 2
    for example in examples:
        exec(example, {})

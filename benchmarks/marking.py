"""The command on a class of 100, against the time that it takes to import torch."""

import csv
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common.measure import Figure, import_seconds, process_seconds, report

SOLUTION = (Path(__file__).parents[1] / "examples/marking/solution.py").read_text(encoding="utf-8")
SLIPS = [  # seven in ten are right
    *[("", "")] * 7,
    ("q.size(-1) ** 0.5", "x.size(-1) ** 0.5"),
    ("@ v).transpose(1, 2).flatten(2)", "@ v).reshape(x.shape)"),
    ("mask is not None", "False"),
]
COMMAND = "from transformer_spec.cli import app; app()"


def figures(submissions: int = 100) -> Iterator[Figure]:
    one_import = import_seconds()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "class").mkdir()
        Path(folder, "solution.py").write_text(SOLUTION, encoding="utf-8")
        slips = [SLIPS[number % len(SLIPS)] for number in range(submissions)]
        for number, slip in enumerate(slips):
            Path(folder, "class", f"{number:03}.py").write_text(SOLUTION.replace(*slip), encoding="utf-8")
        flags = "--like", "solution.py", "--csv", "marks.csv", "--feedback", "pages", "--jobs", "1"
        marking = process_seconds("-c", COMMAND, "check", "class", *flags, folder=folder)
        with Path(folder, "marks.csv").open(encoding="utf-8-sig", newline="") as marks:
            verdicts = [row["verdict"] for row in csv.DictReader(marks)]
    expected = ["deviates" if old else "conforms" for old, _ in slips]
    yield Figure(f"{submissions} submissions: time / import torch", marking / one_import, "at most", 60)
    yield Figure("wrong marks", sum(a != b for a, b in zip(verdicts, expected, strict=True)), "at most", 0)


if __name__ == "__main__":
    report(figures())

"""check() on the causal models of transformers that are made of attention layers. It needs transformers."""

import logging
import runpy
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from common.measure import Figure, import_seconds, report, seconds

from transformer_spec import Report, check

CENSUS = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "ecosystem" / "census.py"))


def figures() -> Iterator[Figure]:
    reports: list[Report] = []
    models = filter(CENSUS["attention_only"], map(CENSUS["build"], CENSUS["names"]()))
    times = [seconds(lambda model=model: reports.append(check(model))) for model in models]
    yield Figure(f"accepted, % of {len(reports)}", 100 * sum(map(bool, reports)) / len(reports), "at least", 85)
    yield Figure("median time, in torch imports", median(times) / import_seconds(), "at most", 2)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    report(figures())

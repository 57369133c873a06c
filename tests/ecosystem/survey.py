"""check() on every causal model of transformers. `python tests/ecosystem/survey.py [NAME ...]` prints a line each."""

import logging
import sys
import time
import warnings
from typing import NamedTuple

import census

from transformer_spec import check

USES = "cache", "generat", "loss"


class Row(NamedTuple):
    name: str
    attention_only: bool
    verdict: str
    faults: list[str]
    uses: list[str]  # those that were exercised
    seconds: float


def row(name):
    model = census.build(name)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        report = check(model)
    seconds = round(time.process_time() - start, 1)
    faults = [each.id for each in report.findings if each.severity == "fault"]
    uses = [use for use in USES if any(phrase.startswith(use) for phrase in report.reading)]
    return Row(name, census.attention_only(model), report.verdict, faults, uses, seconds)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    for name in sys.argv[1:] or census.names():
        print(*row(name), sep="\t", flush=True)

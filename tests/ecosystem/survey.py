"""check() on every causal model of transformers: `python tests/ecosystem/survey.py [NAME ...]` prints docs/models.md's rows."""

import logging
import sys
import time
import warnings

import census

from transformer_spec import check

USES = "cache", "generat", "loss"


def row(name):
    """The name, whether all layers are attention, the verdict, its causes, what else was tried, and the CPU seconds."""
    model = census.build(name)
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        report = check(model)
    causes = [each.id for each in report.findings if each.severity == "fault"]
    tried = [use for use in USES if any(phrase.startswith(use) for phrase in report.reading)]
    seconds = time.process_time() - start
    return name, census.attention_only(model), report.verdict, causes, tried, seconds, report


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    for name in sys.argv[1:] or census.names():
        _, plain, verdict, causes, tried, seconds, _ = row(name)
        print(f"| {name} | {'attention' if plain else 'mixed'} | {verdict} | {', '.join(causes)} | {len(tried)} | {seconds:.1f} |")

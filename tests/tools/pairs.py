"""How often `check` names both causes of two catalogue faults in one module: python -m tools.pairs [COUNT] [SEED]"""

import itertools
import random
import sys

import torch

from catalogue import FAULTS, combine
from catalogue.causes import CAUSE_OF
from transformer_spec import check


def faults_in(report):
    return {finding.id for finding in report.findings if finding.severity == "fault"}


def runs(entry):
    subject = entry.subject()
    try:
        with torch.no_grad():
            subject(subject.case())
    except (RuntimeError, ValueError):
        return False
    return True


def sample(count, seed):
    """Compatible pairs: they change different steps, have different causes, and run together."""
    pairs = list(itertools.combinations([entry for entry in FAULTS if entry.name in CAUSE_OF], 2))
    random.Random(seed).shuffle(pairs)
    merged = ((combine(*pair), {CAUSE_OF[entry.name] for entry in pair}) for pair in pairs)
    compatible = ((entry, causes) for entry, causes in merged if entry and entry.kind and len(causes) == 2)
    return list(itertools.islice(((entry, causes) for entry, causes in compatible if runs(entry)), count))


def main(count=150, seed=0):
    both = exact = 0
    for entry, causes in sample(count, seed):
        found = faults_in(check(entry.module()))
        both, exact = both + (causes <= found), exact + (causes == found)
        if found != causes:
            print(f"{entry.name}: missed {sorted(causes - found)}, also named {sorted(found - causes)}", flush=True)
    print(f"Both causes named in {both} of {count} pairs, and no other cause in {exact} of them.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

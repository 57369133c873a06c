"""Show which clauses catch which faults, beside what two cheaper tests catch."""

import argparse
import collections
import functools
import multiprocessing
import os
import sys
from dataclasses import dataclass

import torch

from catalogue import BASE, FAULTS, REWRITES, rivals
from catalogue.running import catches, clauses, reaches
from catalogue.seeds import false_alarms


@dataclass
class Row:
    failing: list[str]
    named: bool  # whether its own clause catches it
    translations: bool
    allclose: bool | None  # None where torch.nn has no twin
    masked_allclose: bool | None


def is_tried(clause, entry, thorough):
    """Besides its own clause, a fault meets the quick ones. Unless `thorough`, a module meets only those on modules."""
    near = thorough or clause.kinds or not entry.kind
    return clause.id == entry.clause or (near and not clause.slow and reaches(clause, entry))


def measure(index, thorough):
    entry = FAULTS[index]
    tried = [clause for clause in clauses().values() if is_tried(clause, entry, thorough)]
    failing = [clause.id for clause in tried if catches(clause, entry)]
    compared = [rivals.allclose(entry, masked) if rivals.has_twin(entry) else None for masked in (False, True)]
    return Row(failing, entry.clause in failing, rivals.two_translations(entry), *compared)


def show_faults(pool, names):
    twinned = filter(rivals.has_twin, REWRITES)
    if rivals.two_translations(BASE) or any(rivals.allclose(entry, masked=True) for entry in twinned):
        sys.exit("A rival test fails on correct code, so its catches would mean nothing.")
    chosen = [index for index, entry in enumerate(FAULTS) if not names or entry.name in names]
    rows = {}
    print(f"{'fault':44}{'tag':10}{'caught by':44}{'others':>6}  sentences  allclose")
    for index, row in zip(chosen, pool.imap(functools.partial(measure, thorough=bool(names)), chosen), strict=True):
        entry, rows[FAULTS[index]] = FAULTS[index], row
        by = entry.clause if row.named else f"MISSED by {entry.clause}"
        sentences = "caught" if row.translations else "."
        missed = "." if rivals.has_twin(entry) else "no twin"
        allclose = "caught" if row.allclose else "with masks" if row.masked_allclose else missed
        print(f"{entry.name:44}{entry.tag:10}{by:44}{len(row.failing) - row.named:6}  {sentences:11}{allclose}")
        if names:
            print(f"    {entry.summary}", *row.failing, sep="\n    - ")
    if not names:
        show_totals(rows)
    return all(row.named for row in rows.values())


def show_totals(rows):
    counts = collections.Counter(clause for row in rows.values() for clause in row.failing)
    print(f"\n{'clause':54}faults caught")
    for clause in clauses().values():
        print(f"{clause.id + ' (slow)' * clause.slow:54}{counts[clause.id]:13}")
    twins = {entry: row for entry, row in rows.items() if rivals.has_twin(entry)}
    groups = {
        "in a block that torch.nn has": twins.values(),
        "  of those, intrinsic": [row for entry, row in twins.items() if entry.tag == "intrinsic"],
        "elsewhere, with no twin to compare": [row for entry, row in rows.items() if entry not in twins],
    }
    print(f"\n{'faults of our own catalogue':42}count  clauses  two sentences  allclose  allclose with masks")
    for title, group in groups.items():
        widths = {"named": 9, "translations": 15, "allclose": 10, "masked_allclose": 21}
        totals = "".join(f"{total([getattr(row, name) for row in group]):>{width}}" for name, width in widths.items())
        print(f"{title:42}{len(group):5}{totals}")


def total(results):
    """A method that cannot apply has missed nothing."""
    return "-" if None in results else sum(results)


def on_seed(seed):
    return false_alarms(seed, REWRITES)


def show_seeds(pool, seeds):
    runs = alarms = 0
    for count, messages in pool.imap(on_seed, seeds):
        runs, alarms = runs + count, alarms + len(messages)
        for message in messages:
            print(message)
    print(
        f"Seeds {seeds[0]} to {seeds[-1]} on impl and {len(REWRITES)} rewrites: {alarms} alarms in {runs} clause runs"
    )
    return not alarms


def main():
    parser = argparse.ArgumentParser(prog="python -m catalogue", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="FAULT", help="only these, with every quick clause that catches them"
    )
    parser.add_argument("--seeds", type=int, nargs=2, metavar=("FIRST", "LAST"), help="look for false alarms instead")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes (default: one per core)")
    options = parser.parse_args()
    if unknown := set(options.names) - {entry.name for entry in FAULTS}:
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    if options.jobs < 1 or (options.seeds and options.seeds[0] > options.seeds[1]):
        parser.error("expected at least one job, and FIRST at most LAST")
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        if options.seeds:
            return show_seeds(pool, range(options.seeds[0], options.seeds[1] + 1))
        return show_faults(pool, options.names)


if __name__ == "__main__":
    sys.exit(not main())

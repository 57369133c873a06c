"""The sentences that the terminal and the page share."""

import os
import re
import sys
from collections import Counter
from collections.abc import Sequence

from .data import EXIT_CODES, Data, by_submission, own, with_status, worst

CLAIMS = {
    "conforms": "conforms to {}",
    "variant": "is a variant of {}",
    "deviates": "deviates from {}",
    "unchecked": "is unchecked",
}


def visible(text: str) -> str:
    """Control characters spelt out, so that a name in the user's code cannot restyle or rewrite the screen."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def claim(report: Data) -> str:
    return CLAIMS[report["verdict"]].format(report["reference"])


def score(report: Data) -> str:
    """Counts only the clauses that ran."""
    passed, failed = (len(with_status(report, status)) for status in ("passed", "failed"))
    ran = count(passed + failed, "clause")
    if failed:
        clauses = f"{failed} of {ran} {'fails' if failed == 1 else 'fail'}"
    else:
        clauses = f"{ran} {'passes' if passed == 1 else 'pass'}" if passed else "no clause ran"
    causes = sum(finding["severity"] == "fault" for finding in report["findings"])
    return f"{count(causes, 'cause')}, {clauses}" if causes else clauses


def brief(reports: Sequence[Data]) -> tuple[str, str]:
    """The verdict on a module or a submission and its reasons, for one row among many."""
    counted = own(reports)
    errors = [report["error"].splitlines()[0] for report in counted if report.get("error")]
    findings = [each for report in counted for each in report["findings"] if matters(each)]
    ids = [each["id"] for each in sorted(findings, key=lambda each: each["severity"] != "fault")]
    return worst(reports), ", ".join(dict.fromkeys([*ids, *errors[:1]]))


def first_trouble(reports: Sequence[Data]) -> str:
    """What to look at first, with its place."""
    for report in sorted(own(reports), key=lambda report: list(EXIT_CODES).index(report["verdict"])):
        if report.get("error"):
            return " ".join(report["error"].split())
        for finding in filter(matters, report["findings"]):
            return " ".join([finding["summary"], *(f"At {where}" for where, _ in spots(finding, 1)[:1])])
    return next((warning for report in own(reports) for warning in report["warnings"]), "")


def rows(reports: Sequence[Data], marking: bool) -> dict[str, list[Data]]:
    """What a run's table has a row for: its submissions, or its modules."""
    return by_submission(reports) if marking else {report["target"]: [report] for report in own(reports)}


def tally(reports: Sequence[Data], marking: bool = False) -> str:
    counts = Counter(map(worst, rows(reports, marking).values()))
    each = ", ".join(f"{verdict}: {counts[verdict]}" for verdict in EXIT_CODES if counts[verdict])
    return f"{count(counts.total(), 'submission' if marking else 'module')} ({each})"


def skipped(reports: Sequence[Data]) -> str:
    names = [report["target"].rpartition(":")[2] for report in reports if report.get("skipped")]
    return f"{some(names, 12)} (no attention in {'it' if len(names) == 1 else 'them'})" if names else ""


def matters(finding: Data) -> bool:
    """Whether it bears on the verdict."""
    return bool(finding["severity"] != "note" or finding["blocks"])


def cell_name(notebook: str, number: int) -> str:
    """What stands for the file of a cell's code. Cells count from 1, text cells included."""
    return f"{notebook}:cell {number}"


def split_cell(file: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.*\.ipynb):cell (\d+)", file, re.DOTALL | re.IGNORECASE)
    return (match[1], int(match[2])) if match else (file, None)


def location(file: str, line: int | None) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell and (
        label := shell.compile.format_code_name(file)
    ):  # a running notebook keeps its cells in temporary files
        file = " ".join(label)
    return file.removeprefix(os.getcwd() + os.sep) + (f":{line}" if line else "")


def spots(finding: Data, limit: int) -> list[tuple[str, str]]:
    """Where it is, and the code there. Six layers that run the same line are one spot."""
    lines: dict[tuple[str, str], list[str]] = {}
    for place in finding["places"]:
        paths = lines.setdefault((location(place["file"] or "", place["line"]), place["code"]), [])
        if place["path"] and place["path"] not in paths:
            paths.append(place["path"])
    named = [(line, some(paths, limit), code) for (line, code), paths in lines.items() if line or paths]
    return [(f"{line}, in {paths}" if line and paths else line or paths, code) for line, paths, code in named]

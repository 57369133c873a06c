"""The sentences that the terminal and the page share."""

import os
from collections import Counter
from collections.abc import Sequence

from .data import EXIT_CODES, Data, with_status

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


def brief(report: Data) -> tuple[str, str]:
    """A status and its reason, for one row among many."""
    if report.get("part_of"):
        return "part", f"checked only inside {report['part_of']}"
    if report.get("error"):
        return "unchecked", report["error"].splitlines()[0]
    return report["verdict"], ", ".join(each["id"] for each in report["findings"] if matters(each))


def tally(reports: Sequence[Data]) -> str:
    counts = Counter(brief(report)[0] for report in reports)
    return ", ".join(f"{status}: {counts[status]}" for status in (*EXIT_CODES, "part") if counts[status])


def matters(finding: Data) -> bool:
    """Whether it bears on the verdict."""
    return bool(finding["severity"] != "note" or finding["blocks"])


def location(file: str, line: int | None) -> str:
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

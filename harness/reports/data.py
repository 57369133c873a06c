"""A report as plain data. Every view is drawn from it, so the command's own process never needs torch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Data = dict[str, Any]

VERSION = 1
ACCEPTED = ("conforms", "variant")
EXIT_CODES = {"deviates": 1, "unchecked": 2, "variant": 0, "conforms": 0}  # worst first


class Solution(NamedTuple):
    """What `--like` holds submissions to."""

    name: str
    reports: list[Data]  # each with an `outline`. Empty while the solution itself is being checked


def failure(name: str, error: str | None) -> Data:
    """In place of a report, for a target that never got one."""
    empty: Data = {key: [] for key in ("findings", "clauses", "reading", "warnings", "aspects")} | {"design": {}}
    return dict(version=VERSION, name=name, verdict="unchecked", kind=None, reference=None, **empty, error=error)


def listed(report: Data, target: str) -> Data:
    """With the keys that the command adds."""
    added: Data = {"target": target, "built_as": None, "part_of": None, "parts": [], "skipped": False, "error": None}
    return report | {key: value for key, value in added.items() if key not in report}


def own(reports: Sequence[Data]) -> list[Data]:
    """Those with a verdict of their own: not a part that was judged inside another, nor what is no Transformer."""
    return [report for report in reports if not (report.get("part_of") or report.get("skipped"))]


def worst(reports: Sequence[Data]) -> str:
    verdicts: list[str] = [report["verdict"] for report in own(reports)]
    return min(verdicts, key=list(EXIT_CODES).index)


def by_submission(reports: Sequence[Data]) -> dict[str, list[Data]]:
    found: dict[str, list[Data]] = {}
    for report in reports:
        found.setdefault(report["submission"], []).append(report)
    return found


def faults(report: Data) -> list[Data]:
    return [finding for finding in report["findings"] if finding["severity"] == "fault"]


def is_harmless(finding: Data) -> bool:
    return bool(finding["severity"] != "fault" and not finding["blocks"])


def with_status(report: Data, status: str) -> list[Data]:
    return [outcome for outcome in report["clauses"] if outcome["status"] == status]


def without_pictures(report: Data) -> Data:
    findings = [{key: value for key, value in each.items() if key != "picture"} for each in report["findings"]]
    return report | {"findings": findings}


def whole(reports: Sequence[Data]) -> Data:
    """What `--json` prints."""
    verdict = worst(reports) if reports else None
    return {"version": VERSION, "verdict": verdict, "reports": [*map(without_pictures, reports)]}

"""A report as plain data. Every view is drawn from it, so the command's own process never needs torch."""

from collections.abc import Sequence
from typing import Any

Data = dict[str, Any]

VERSION = 1
ACCEPTED = ("conforms", "variant")
EXIT_CODES = {"deviates": 1, "unchecked": 2, "variant": 0, "conforms": 0}  # worst first


def failure(name: str, error: str) -> Data:
    """In place of a report, for a target that never got one."""
    lists: Data = {key: [] for key in ("findings", "clauses", "reading", "warnings")}
    return dict(version=VERSION, name=name, verdict="unchecked", kind=None, reference=None, **lists, error=error)


def worst(reports: Sequence[Data]) -> str:
    """A helper class that was checked inside another has no verdict of its own."""
    verdicts: list[str] = [report["verdict"] for report in reports if not report.get("part_of")]
    return min(verdicts, key=list(EXIT_CODES).index)


def with_status(report: Data, status: str) -> list[Data]:
    return [outcome for outcome in report["clauses"] if outcome["status"] == status]


def without_pictures(report: Data) -> Data:
    findings = [{key: value for key, value in each.items() if key != "picture"} for each in report["findings"]]
    return report | {"findings": findings}

"""A class's marks as CSV, one row for each submission."""

import csv
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from .data import Data, faults, own, with_status, worst
from .wording import first_trouble, visible

COLUMNS = "submission", "verdict", "causes", "modules", "passed", "failed", "computed by", "first finding", "feedback"
FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@＝＋－＠])")  # some locales split a row at semicolons


def sheet(submissions: Mapping[str, list[Data]], pages: Mapping[str, Path]) -> str:
    text = io.StringIO()
    rows = ([name, *_marks(reports), pages.get(name, "")] for name, reports in submissions.items())
    csv.writer(text).writerows([COLUMNS, *([_as_text(cell) for cell in row] for row in rows)])
    return text.getvalue()


def _marks(reports: list[Data]) -> list[object]:
    counted = own(reports)
    causes = (finding["id"] for report in counted for finding in faults(report))
    modules = (report["target"].rpartition(":")[2] for report in reports if report["target"] != report["submission"])
    borrowed = (report.get("design", {}).get("computed by") for report in reports)
    passed, failed = (
        {outcome["id"] for report in counted for outcome in with_status(report, status)}
        for status in ("passed", "failed")
    )
    totals = len(passed - failed), len(failed)
    return [
        worst(reports),
        _each_once(causes),
        _each_once(modules),
        *totals,
        _each_once(borrowed),
        first_trouble(reports),
    ]


def _each_once(names: Iterable[str | None]) -> str:
    return " ".join(dict.fromkeys(filter(None, names)))


def _as_text(cell: object) -> str:
    """A spreadsheet would run a name such as `=cmd|...` as a formula."""
    return FORMULA.sub(r"\1'", visible(str(cell)))


def page_names(submissions: Iterable[str]) -> dict[str, str]:
    """A file name for each, made of what tells its path from the others'. No two differ only in case."""
    parts = {name: Path(os.path.abspath(name)).parts for name in submissions}
    shared = len(os.path.commonprefix([each[:-1] for each in parts.values()]))
    names: dict[str, str] = {}
    for submission, each in parts.items():
        stem = (
            re.sub(r"\W+", "-", re.sub(r"(?i)\.(py|ipynb|zip)\b", "", "-".join(each[shared:]))).strip("-")[:60]
            or "page"
        )
        taken = {name.casefold() for name in names.values()}
        options = [f"{stem}.html", *(f"{stem}-{number}.html" for number in range(2, len(taken) + 2))]
        names[submission] = next(name for name in options if name.casefold() not in taken)
    return names

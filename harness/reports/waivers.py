"""Waivers in the user's source: `# transformer-spec: allow attention.scale`, on the line that a finding names."""

import linecache
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from ..core.causes import Finding, Place
from .data import Data

WAIVER = re.compile(r"#\s*transformer-spec:\s*allow\s+([\w.-]+(?:\s*,\s*[\w.-]+)*)")


def _ids(line: str) -> list[str]:
    return [id.strip() for listed in WAIVER.findall(line) for id in listed.split(",")]


def _is_waived(id: str, place: Place) -> bool:
    return bool(place.file and place.line) and id in _ids(linecache.getline(place.file or "", place.line or 0))


def waived_everywhere(findings: Iterable[Finding]) -> list[str]:
    """The ids of the findings with a waiver at each of their places. Others lose the places that have one."""
    ids = []
    for finding in findings:
        if left := [place for place in finding.places if not _is_waived(finding.id, place)]:
            finding.places = left
        elif finding.places:
            ids.append(finding.id)
    return ids


def unmatched(files: Iterable[str], reports: Sequence[Data]) -> Iterator[str]:
    """A warning for each waiver that no finding needed. One whose cause stands elsewhere is given the doubt."""
    findings = [finding for report in reports for finding in report["findings"]]
    standing = {finding["id"] for finding in findings if finding["severity"] == "fault"}
    used = {
        (finding["id"], os.path.realpath(place["file"]), place["line"])
        for finding in findings
        for place in finding["places"]
        if place["file"]
    }
    for file in (each for each in files if each.endswith(".py")):
        linecache.checkcache(file)
        for number, line in enumerate(linecache.getlines(file), 1):
            idle = (id for id in _ids(line) if id not in standing and (id, os.path.realpath(file), number) not in used)
            yield from (f"the waiver of {id} at {file}:{number} matches no finding" for id in idle)

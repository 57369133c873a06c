"""Reports for tools: one line for each finding, GitHub's annotations, SARIF and JUnit."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import PurePath
from urllib.parse import quote
from xml.etree import ElementTree

from .data import Data, own, whole
from .wording import location, split_cell, visible

ERROR = "unchecked.error"


@dataclass(frozen=True)
class Line:
    """A fault, or something that leaves a target unchecked."""

    id: str
    is_fault: bool
    summary: str
    fix: str
    file: str
    line: int | None
    cell: int | None = None


def lines(report: Data) -> Iterator[Line]:
    target = report["target"].rpartition(":")[0] or report["target"]
    if report["error"]:
        yield Line(ERROR, False, " ".join(report["error"].split()), "", target, None)
    for each in report["findings"]:
        if (each["severity"] == "fault" or each["blocks"]) and not each.get("same_as"):
            place: Data = next((place for place in each["places"] if place["file"]), {"file": target, "line": None})
            file, cell = split_cell(location(place["file"], None))
            yield Line(each["id"], each["severity"] == "fault", each["summary"], each["fix"], file, place["line"], cell)


def _all_lines(reports: Sequence[Data]) -> list[Line]:
    return [line for report in own(reports) for line in lines(report)]


def _concise(each: Line) -> str:
    where = [each.file, each.cell and f"cell {each.cell}", each.line]
    return visible(f"{':'.join(str(part) for part in where if part)}: {each.id} {each.summary}")


def concise(reports: Sequence[Data]) -> str:
    return "\n".join(map(_concise, _all_lines(reports)))


def github(reports: Sequence[Data]) -> str:
    def data(text: str) -> str:
        return visible(text).replace("%", "%25")

    def annotation(each: Line) -> str:
        properties = {"title": each.id, "file": each.file, "line": not each.cell and each.line}
        escaped = {
            name: data(str(value)).replace(":", "%3A").replace(",", "%2C")
            for name, value in properties.items()
            if value
        }
        listed = ",".join(f"{name}={value}" for name, value in escaped.items())
        return f"::{'error' if each.is_fault else 'warning'} {listed}::{data(f'{_concise(each)} {each.fix}'.strip())}"

    return "\n".join(map(annotation, _all_lines(reports)))


def sarif(reports: Sequence[Data]) -> str:
    def result(each: Line) -> Data:
        place: Data = {"artifactLocation": {"uri": quote(PurePath(each.file).as_posix(), errors="replace")}}
        place |= {"region": {"startLine": each.line}} if each.line and not each.cell else {}
        text = each.summary.replace("[", "\\[").replace("]", "\\]")  # or it could be read as a link
        level = "error" if each.is_fault else "warning"
        return {
            "ruleId": each.id,
            "level": level,
            "message": {"text": text},
            "locations": [{"physicalLocation": place}],
        }

    found = _all_lines(reports)
    rules = {each.id: {"id": each.id, "help": {"text": each.fix}} for each in found}
    driver = {"name": "transformer-spec", "version": version("transformer-spec"), "rules": [*rules.values()]}
    run = {"tool": {"driver": driver}, "results": [*map(result, found)]}
    return json.dumps(
        {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}, indent=2
    )


def junit(reports: Sequence[Data]) -> str:
    """A test case for each module or run. One that is unchecked is an error, and never a pass."""
    verdicts = [report["verdict"] for report in own(reports)]
    counts = {"tests": len(verdicts), "failures": verdicts.count("deviates"), "errors": verdicts.count("unchecked")}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root, "testsuite", {"name": "transformer-spec"} | {k: str(n) for k, n in counts.items()}
    )
    for report in own(reports):
        case = ElementTree.SubElement(suite, "testcase", classname="transformer-spec", name=visible(report["target"]))
        if tag := {"deviates": "failure", "unchecked": "error"}.get(report["verdict"]):
            said = [*map(_concise, lines(report))]
            ElementTree.SubElement(case, tag, message=[*said, report["verdict"]][0]).text = "\n".join(said)
    ElementTree.indent(root)
    return str(ElementTree.tostring(root, "us-ascii", xml_declaration=True), "ascii")


FORMATS: dict[str, Callable[[Sequence[Data]], str]] = {
    "concise": concise,
    "github": github,
    "sarif": sarif,
    "junit": junit,
    "json": lambda reports: json.dumps(whole(reports), indent=2),
}

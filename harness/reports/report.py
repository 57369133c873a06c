"""What `check` returns: a verdict, its causes, how the module was read, and what became of each clause."""

import linecache
from dataclasses import asdict, dataclass, field

from ..core.causes import Finding, Place
from . import page, terminal
from .data import ACCEPTED, VERSION, Data


@dataclass(frozen=True)
class Outcome:
    """One clause, over the module and all of its parts."""

    id: str
    statement: str
    status: str  # "passed", "failed" or "not run"
    detail: str = ""  # the assertion's message, or why it did not run


@dataclass(repr=False)
class Report:
    name: str  # of the module's class
    kind: str | None = None  # None if it could not be read at all
    reference: str = "torch.nn"  # what it was compared with
    findings: list[Finding] = field(default_factory=list)
    clauses: list[Outcome] = field(default_factory=list)
    reading: list[str] = field(default_factory=list)  # short phrases, such as "batch first" and "8 heads"
    warnings: list[str] = field(default_factory=list)
    design: dict[str, str] = field(default_factory=dict)  # by topic, to hold one module to another

    @property
    def verdict(self) -> str:
        severities = {finding.severity for finding in self.findings}
        if "fault" in severities:
            return "deviates"
        nothing_passed = not any(outcome.status == "passed" for outcome in self.clauses)
        if nothing_passed or any(finding.cause.blocks for finding in self.findings):
            return "unchecked"
        return "variant" if "variant" in severities else "conforms"

    def assert_conforms(self) -> None:
        """Raise AssertionError, with the report as its message, unless the verdict is "conforms" or "variant"."""
        __tracebackhide__ = True  # pytest then points at the caller's line
        if not self:
            raise AssertionError(str(self))

    def to_dict(self, *, pictures: bool = False) -> Data:
        """Plain data, as in docs/reports.md. `pictures` adds the numbers behind the heat maps."""
        return {
            "version": VERSION,
            "name": self.name,
            "verdict": self.verdict,
            "kind": self.kind,
            "reference": self.reference,
            "findings": [_finding(finding, pictures) for finding in self.findings],
            "clauses": [asdict(outcome) for outcome in self.clauses],
            "reading": list(self.reading),
            "warnings": list(self.warnings),
            "design": dict(self.design),
        }

    def html(self) -> str:
        """One self-contained page."""
        return page.whole([self.to_dict(pictures=True)])

    def __bool__(self) -> bool:
        """So that `assert check(module)` cannot pass on a faulty module."""
        return self.verdict in ACCEPTED

    def __repr__(self) -> str:
        return terminal.report(self.to_dict()).plain

    def _repr_html_(self) -> str:
        return page.fragment(self.to_dict(pictures=True))


def _finding(finding: Finding, pictures: bool) -> Data:
    data: Data = {
        "id": finding.id,
        "severity": finding.severity,
        "summary": finding.summary,
        "should": finding.cause.should,
        "fix": finding.cause.fix,
        "evidence": finding.evidence,
        "consequences": list(finding.consequences),
        "stages": list(finding.stages),
        "places": [_place(place) for place in finding.places],
        "blocks": finding.cause.blocks,
    }
    if pictures and finding.picture and finding.cause.severity != "variant":  # a design equals its own formula
        data["picture"] = dict(zip(("expected", "actual"), (each.tolist() for each in finding.picture), strict=True))
    return data


def _place(place: Place) -> Data:
    code = linecache.getline(place.file, place.line).strip() if place.file and place.line else ""
    return {"path": place.path, "file": place.file, "line": place.line, "code": code}

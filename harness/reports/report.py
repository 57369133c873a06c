"""What `check` returns: a verdict, its causes, how the module was read, and what became of each clause."""

import linecache
from dataclasses import asdict, dataclass, field

from ..core.causes import Cause, Finding, Place
from . import page, terminal
from .data import ACCEPTED, VERSION, Data, own, without_pictures, worst


@dataclass(frozen=True)
class Outcome:
    """One clause, over the module and all of its parts."""

    id: str
    statement: str
    status: str  # "passed", "failed" or "not run"
    detail: str = ""  # the assertion's message, or why it did not run


@dataclass(frozen=True)
class Aspect:
    name: str  # such as "Behaviour" or "Cache"
    status: str  # "holds", "fails", "in part" or "unchecked"; empty for a list of what was left out
    details: list[str]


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
    aspects: list[Aspect] = field(default_factory=list)
    steps: list[Data] = field(default_factory=list)  # the measures of a watched run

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
            "aspects": [asdict(aspect) for aspect in self.aspects],
        } | ({"steps": self.steps} if self.steps else {})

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


@dataclass(repr=False)
class Reports(Report):
    """On all that a file or a folder holds. Its members are those of the module that fared worst."""

    reports: list[Data] = field(default_factory=list)

    @classmethod
    def of(cls, reports: list[Data]) -> "Reports":
        data = _worst(reports)
        findings, clauses = map(_from_data, data["findings"]), (Outcome(**each) for each in data["clauses"])
        same = {key: data[key] for key in ("name", "kind", "reference", "reading", "warnings", "design")}
        aspects = [Aspect(**each) for each in data["aspects"]]
        return cls(**same, findings=[*findings], clauses=[*clauses], aspects=aspects, reports=reports)

    def to_dict(self, *, pictures: bool = False) -> Data:
        return _worst(self.reports) if pictures else without_pictures(_worst(self.reports))

    def html(self) -> str:
        return page.whole(self.reports)

    def __repr__(self) -> str:
        return terminal.reports(self.reports).plain


def _worst(reports: list[Data]) -> Data:
    return next(each for each in own(reports) if each["verdict"] == worst(reports))


def _from_data(data: Data) -> Finding:
    cause = Cause(data["id"], data["summary"], data["should"], data["fix"], data["severity"], blocks=data["blocks"])
    places = [Place(each["path"], each["file"], each["line"]) for each in data["places"]]
    same = {key: data[key] for key in ("severity", "summary", "evidence", "stages", "consequences", "clause")}
    return Finding(cause, places=places, **same)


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
        "clause": finding.clause,
        "blocks": finding.cause.blocks,
    }
    if pictures and finding.picture and finding.cause.severity != "variant":  # a design equals its own formula
        data["picture"] = dict(zip(("expected", "actual"), (each.tolist() for each in finding.picture), strict=True))
    return data


def _place(place: Place) -> Data:
    code = linecache.getline(place.file, place.line).strip() if place.file and place.line else ""
    return {"path": place.path, "file": place.file, "line": place.line, "code": code}

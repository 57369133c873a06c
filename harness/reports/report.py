"""What `check` returns: a verdict, its causes, how the module was read, and what became of each clause."""

from dataclasses import dataclass, field

from ..diagnosis.causes import Finding


@dataclass(frozen=True)
class Outcome:
    """One clause, over the module and all of its parts."""

    id: str
    statement: str
    status: str  # "passed", "failed" or "not run"
    detail: str = ""  # the assertion's message, or why it did not run


@dataclass
class Report:
    name: str  # of the module's class
    kind: str | None = None  # None if it could not be read at all
    reference: str = "torch.nn"  # what it was compared with
    findings: list[Finding] = field(default_factory=list)
    clauses: list[Outcome] = field(default_factory=list)
    reading: list[str] = field(default_factory=list)  # short phrases, such as "batch first" and "8 heads"
    warnings: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        severities = {finding.severity for finding in self.findings}
        if "fault" in severities:
            return "deviates"
        nothing_passed = not any(outcome.status == "passed" for outcome in self.clauses)
        if nothing_passed or any(finding.cause.blocks for finding in self.findings):
            return "unchecked"
        return "variant" if "variant" in severities else "conforms"

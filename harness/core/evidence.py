"""What one phase of the analysis has to say about a module."""

from dataclasses import dataclass

from .causes import Finding


@dataclass(frozen=True)
class Evidence:
    findings: tuple[Finding, ...] = ()
    phrases: tuple[str, ...] = ()  # for the report's "Read as"
    not_exercised: tuple[str, ...] = ()  # arguments, methods and sizes that a pass does not cover
    exercised: tuple[str, ...] = ()  # the arguments that it did pass

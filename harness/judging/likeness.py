"""Hold a submission to the teacher's solution: the same modules, the same calls, and the same design."""

import inspect
import re
from collections.abc import Iterable, Iterator
from inspect import Parameter
from typing import Any

from ..core.causes import Cause, Finding, Place
from ..reports.data import ACCEPTED, Data, Solution
from ..reports.report import Outcome, Report

MISSING = Cause(
    "like.missing",
    "It lacks {a module that the solution has}.",
    "Every module of the solution should be there.",
    "Write it, under that name.",
)
CALL = Cause(
    "like.call",
    "{A module does not take the solution's calls}.",
    "It should take every call that the solution's takes.",
    "Give it the same parameters, in the same order.",
)
DESIGN = Cause(
    "like.design",
    "{A module has another design or convention than the solution's}.",
    "It should have the design and the conventions of the solution.",
    "Follow the assignment there.",
)
BORROWED = Cause(
    "like.borrowed",
    "The work is done by {torch's own attention or layer}.",
    "It should be written out, as it is in the solution.",
    "Compute it from tensor operations.",
)
RENAMED = Cause(
    "like.renamed",
    "{Something has another name than in the solution}.",
    "This matters only to code that uses the name.",
    "Rename it if the assignment gives the name.",
    "note",
)
UNREAD = Cause(
    "like.unread",
    "The design of {a module} could not be read, so it was not compared.",
    "It should get a verdict when it is checked alone, as the solution's does.",
    "Check that module by its name, as in file.py:Name, to see why.",
    "note",
    blocks=True,
)
CLAUSES = {
    MISSING: "Every module of the solution is there.",
    CALL: "Each takes the calls that the solution's takes.",
    DESIGN: "Each has the design and the conventions of the solution's.",
    BORROWED: "None leaves to torch's own attention or layer what the solution writes out.",
}
METHODS = "__init__", "forward", "encode", "decode", "generate"
NUMBER = re.compile(r"[\d.]+")
COMPUTED_BY = "computed by"
Difference = tuple[Cause, str, str]  # with its detail, in which {} is the module, and the method to point at
Signature = list[list[Any]]  # a name, whether it is required, and whether it can be passed by position


def outline(name: str, value: Any) -> Data:
    """Its name, its line and its signatures, as plain data. `value` is a class, a function, or None if it is broken."""
    found = {each: getattr(value, each, None) for each in METHODS} if isinstance(value, type) else {"": value}
    methods = {each: method for each, method in found.items() if inspect.isfunction(method)}
    calls = {each: _signature(method, is_method=bool(each)) for each, method in methods.items()}
    own = {each: method.__code__ for each, method in methods.items() if method.__module__ == value.__module__}
    lines = {each: [code.co_filename, code.co_firstlineno] for each, code in own.items()}
    return {"name": name, "calls": calls, "lines": lines}


def _signature(function: Any, is_method: bool) -> Signature | None:
    """None if it takes anything."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    named = [each for each in parameters if each.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    if any(each.kind is Parameter.VAR_POSITIONAL for each in parameters):
        return None
    return [[each.name, each.default is each.empty, each.kind is not Parameter.KEYWORD_ONLY] for each in named]


def differences(name: str, reports: list[Data], solution: Solution, allow: Iterable[str]) -> Report:
    """`reports` are on the submission's modules, with an `outline` each."""
    wanted = [each for each in solution.reports if not _name(each).startswith("_")]
    pairs = _paired([each for each in reports if each.get("outline")], wanted)
    absent = [_name(each) for each in wanted if not any(each is theirs for _, theirs in pairs)]
    findings = [MISSING.seen(", ".join(absent))] if absent else []
    said: dict[tuple[Cause, str], Finding] = {}
    for mine, theirs in reversed(pairs):  # the innermost first, as that is where a difference comes from
        for cause, detail, method in (*_names(mine, theirs), *_calls(mine, theirs), *_design(mine, theirs)):
            lines = mine["outline"]["lines"]
            place = Place("", *lines.get(method, next(iter(lines.values()), [])))
            said.setdefault((cause, detail), cause.seen(detail.replace("{}", _name(mine)), "", [place]))
    findings += said.values()
    for finding in findings:
        finding.severity = "variant" if finding.id in allow and finding.severity == "fault" else finding.severity
    unread = [_name(mine) for mine, theirs in pairs if theirs["verdict"] in ACCEPTED and mine["verdict"] == "unchecked"]
    findings += [UNREAD.seen(", ".join(unread))] if unread else []
    clauses = [_outcome(cause, findings, unread, bool(pairs)) for cause in CLAUSES]
    findings.sort(key=lambda finding: finding.severity == "note")
    return Report(name, reference=solution.name, findings=findings, clauses=clauses)


def _outcome(cause: Cause, findings: list[Finding], unread: list[str], has_pairs: bool) -> Outcome:
    if found := [finding.summary for finding in findings if finding.cause is cause]:
        return Outcome(cause.id, CLAUSES[cause], "failed", " ".join(found))
    if not has_pairs or (unread and cause in (DESIGN, BORROWED)):
        return Outcome(cause.id, CLAUSES[cause], "not run", f"{', '.join(unread) or 'no module'} was not read")
    return Outcome(cause.id, CLAUSES[cause], "passed")


def _name(report: Data) -> str:
    return str(report["outline"]["name"])


def _paired(reports: list[Data], wanted: list[Data]) -> list[tuple[Data, Data]]:
    """By name, however it is capitalised, and what is left by its kind."""
    matches: dict[int, Data] = {}
    for likeness in (lambda each: _name(each).lower().replace("_", ""), lambda each: each["kind"]):
        for number, theirs in enumerate(wanted):
            free = [each for each in reports if not any(each is taken for taken in matches.values())]
            fitting = [each for each in free if likeness(each) and likeness(each) == likeness(theirs)]
            if fitting and number not in matches:
                matches[number] = fitting[0]
    return [(matches[number], wanted[number]) for number in sorted(matches)]


def _names(mine: Data, theirs: Data) -> Iterator[Difference]:
    if _name(mine) != _name(theirs):
        yield RENAMED, f"{{}} is called {_name(theirs)} in the solution", "__init__"


def _calls(mine: Data, theirs: Data) -> Iterator[Difference]:
    own = mine["outline"]["calls"]
    for method, wanted in theirs["outline"]["calls"].items() if own else ():
        title = ".".join(filter(None, [_name(mine), method]))
        if method not in own:
            yield from [(CALL, f"There is no {title}", method)] if method else []
        elif wanted is not None and own[method] is not None:
            both = f"{title} takes ({_shown(own[method])}), and the solution's takes ({_shown(wanted)})"
            if not _takes(own[method], wanted):
                yield CALL, both, method
            elif not {*_names_in(wanted)} <= {*_names_in(own[method])}:
                yield RENAMED, both, method


def _names_in(signature: Signature) -> list[str]:
    return [name for name, _, _ in signature]


def _takes(own: Signature, wanted: Signature) -> bool:
    """Whether each of the solution's parameters has its counterpart: by its place, unless it is keyword-only."""
    names, positional = _names_in(own), [name for name, _, by_position in own if by_position]
    counterparts = {}
    for place, (name, required, by_position) in enumerate(wanted):
        counterpart = positional[place] if by_position and place < len(positional) else name
        moved = counterpart != name and (name in names or counterpart in _names_in(wanted))
        if moved or counterpart not in (positional if by_position else names):
            return False
        counterparts[counterpart] = required
    return not any(required and not counterparts.get(name) for name, required, _ in own)


def _shown(signature: Signature) -> str:
    return ", ".join(name if required else f"{name}=..." for name, required, _ in signature)


def _design(mine: Data, theirs: Data) -> Iterator[Difference]:
    own, wanted = mine.get("design", {}), theirs.get("design", {})
    if own.get(COMPUTED_BY) and not wanted.get(COMPUTED_BY):
        yield BORROWED, own[COMPUTED_BY], "__init__"
    if "unchecked" in (mine["verdict"], theirs["verdict"]):
        return
    same_sizes = mine.get("standard") and theirs.get("standard")
    extra_masks = {topic for topic in own if topic.endswith("mask") and topic not in wanted}
    hidden_by_a_fault = wanted.keys() - own.keys() if mine["verdict"] == "deviates" else set()
    for topic in sorted((wanted | own).keys() - {COMPUTED_BY} - extra_masks - hidden_by_a_fault):
        yours, ours = own.get(topic, "none"), wanted.get(topic, "none")
        if yours != ours and (same_sizes or NUMBER.sub("", yours) != NUMBER.sub("", ours)):
            yield DESIGN, f'{{}} differs in {topic}: "{yours}", where the solution has "{ours}"', "forward"

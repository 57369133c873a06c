"""A cause is one way of going wrong. A finding is a cause, seen in a module, with its evidence."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the command line imports this file, and must not wait for torch
    from torch import Tensor

    from .case import Condition

GAP = re.compile(r"\{([^{}]*)\}")


@dataclass(frozen=True)
class Place:
    path: str = ""  # of the submodule
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, eq=False)
class Cause:
    id: str
    does: str  # the words in {braces} give way to the detail that was found
    should: str
    fix: str
    severity: str = "fault"  # or "variant", or "note"
    ways: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)  # detail: changes to the formula
    at: tuple[str, ...] = ()  # the operations whose line to show
    explains: tuple[str, ...] = ()  # causes that are only consequences of this one
    blocks: bool = False  # whether it leaves the module unchecked
    local: bool = False  # whether it leaves rows, padding and the future as well apart as they were

    @property
    def in_general(self) -> str:
        return GAP.sub(r"\1", self.does)

    def seen(self, detail: object = "", evidence: str = "", places: Iterable[Place] = (), stage: str = "") -> "Finding":
        summary = GAP.sub(lambda gap: str(detail) or gap[1], self.does)
        return Finding(self, self.severity, summary, evidence, list(places), [stage] if stage else [])


@dataclass
class Finding:
    cause: Cause
    severity: str
    summary: str
    evidence: str
    places: list[Place]
    stages: list[str]
    consequences: list[str] = field(default_factory=list)
    clause: str | None = None  # the id of the failing clause that shows it
    is_by_law: bool = False  # whether a law found it, with no help from the reading
    suspects: str = ""  # the id of a cause that no clause has confirmed
    condition: "Condition | None" = None  # under which it was seen, if not on an ordinary call
    picture: "tuple[Tensor, Tensor] | None" = None  # expected and actual, [position, feature]

    @property
    def id(self) -> str:
        return self.cause.id


def one_per_cause(findings: Iterable[Finding]) -> list[Finding]:
    """The same cause in six layers is one finding, and what merely follows from a cause is folded under it."""
    merged: dict[str, Finding] = {}
    for finding in findings:
        first = merged.setdefault(finding.id, finding)
        first.places = list(dict.fromkeys([*first.places, *finding.places]))
        first.stages = list(dict.fromkeys([*first.stages, *finding.stages]))
    for finding in list(merged.values()):
        for id in finding.cause.explains:
            if finding.id in merged and id in merged:
                finding.consequences += [merged[id].summary, *merged.pop(id).consequences]
    return sorted(merged.values(), key=lambda finding: ("fault", "variant", "note").index(finding.severity))


UNEXPLAINED = Cause(
    "unexplained",
    "{A stage differs from the formula}, and no known deviation explains it.",
    "It should follow the formula that `transformer-spec explain` prints for the failing clauses.",
    "Compare that stage with the formula on the smallest failing input.",
)
UNREADABLE = Cause(
    "unchecked.unreadable",
    "It could not be read as a Transformer: {its parts fit no known layout}.",
    "Attention, a layer, a stack, a positional encoding or a whole model from token ids can be checked.",
    "Check its parts one by one, or pass `call=` in Python to reach the part that you mean.",
    "note",
    blocks=True,
)
NOTHING_KNOWN = "it holds no attention with projections, and adds no positions"
UNCALLABLE = Cause(
    "unchecked.uncallable",
    "No way to call it was found. The likeliest call failed with {an error.}",
    "It should accept [batch, length, width] vectors or [batch, length] token ids.",
    "In Python, pass one valid call as `example=(args, kwargs)`, or wrap it with `call=lambda module, x: ...`.",
    "note",
    blocks=True,
)
OTHER_DESIGN = Cause(
    "unchecked.other-design",
    "It uses {a design of its own}, which has no formula here, so that stage was not compared.",
    "It may be right or wrong: its behaviour was probed, and its arithmetic was not checked.",
    "`record` and `verify` can still guard it through a refactor.",
    "note",
    blocks=True,
)
UNCONFIRMED = Cause(
    "unchecked.unconfirmed",
    "It may have a fault that no clause has confirmed. {The reading suspects one.}",
    "A fault is reported only if a clause fails on a call that is known to be valid.",
    "Look at that line. If the call was guessed, pass a valid one as `example=(args, kwargs)` or `--example`.",
    "note",
    blocks=True,
)
FLOAT32 = Cause(
    "precision.float32",
    "A constant is rounded to float32, so results agree to {about 1e-6} rather than to 1e-10.",
    "This is harmless.",
    "Nothing to change.",
    "note",
)


def design(id: str, does: str, **more: Any) -> Cause:
    """The cause for something that people build on purpose, and torch.nn lacks."""
    should = "torch.nn has no counterpart, so the module is compared with this design's formula."
    return Cause(id, does, should, "Nothing to change.", "variant", local=True, **more)

"""A part is one stage of a module as it was read: its formula, its weights by role, and where it departs from torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from os.path import commonprefix
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...core.causes import OTHER_DESIGN, Cause, Finding, Place
from ...core.formula import Form, Step
from ...core.weights import Slot
from ...tracing.graph import Node
from ...tracing.ops import KEEPS_VALUES

if TYPE_CHECKING:
    from .attention.read import Inside
    from .flow import Cut

Picture = tuple[Tensor, Tensor]  # expected and actual


class Sort(Enum):
    """Each value is what a report calls it."""

    SELF = "self-attention"
    CROSS = "cross-attention"
    FF = "feed-forward"
    CONVOLUTION = "convolution module"
    NORM = "norm"
    ACTIVATION = "activation"
    LINEAR = "projection"


class Unknown(Exception):
    """A step follows no formula that is known here. The message says what it uses instead."""


@dataclass(frozen=True, eq=False)
class Deviation:
    """A fault or a design, as it was seen in one step."""

    cause: Cause
    detail: str = ""
    change: Mapping[str, Any] | None = None  # the fields of the formula that express it, if any do
    nodes: Sequence[Node] = ()  # of that step
    evidence: str = ""


@dataclass(frozen=True, eq=False)
class Found:
    """What reading one step adds to a part."""

    deviations: Sequence[Deviation] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the formula
    steps: tuple[Step, ...] = ()
    slots: Mapping[str, Slot] = field(default_factory=dict)
    facts: Mapping[str, str] = field(default_factory=dict)  # topic: a phrase about the function that it computes
    conventions: Mapping[str, str] = field(default_factory=dict)  # topic: how it stores its weights
    error: float = 0.0

    def __add__(self, other: "Found") -> "Found":
        return Found(
            [*self.deviations, *other.deviations],
            {**self.fields, **other.fields},
            self.steps + other.steps,
            {**self.slots, **other.slots},
            {**self.facts, **other.facts},
            {**self.conventions, **other.conventions},
            max(self.error, other.error),
        )

    @property
    def faults(self) -> list[Deviation]:
        return [each for each in self.deviations if each.cause.severity == "fault"]

    @property
    def is_whole(self) -> bool:
        return not any(each.cause.blocks for each in self.deviations)


def fault(cause: Cause, detail: str, nodes: Sequence[Node], evidence: str) -> Found:
    return Found([Deviation(cause, detail, None, nodes, evidence)])


def unknown(what: object, nodes: Sequence[Node] = ()) -> Found:
    return Found([Deviation(OTHER_DESIGN, str(what), None, nodes)])


@dataclass(frozen=True, eq=False)
class Part:
    cut: "Cut"
    sort: Sort
    sources: Sequence[tuple[Node, Tensor | None]]  # query, key and value for attention; otherwise one
    form: Form | None = None  # what it would compute without its faults
    found: Found = Found()
    picture: Picture | None = None
    inside: "Inside | None" = None  # of an attention

    @property
    def attends(self) -> bool:
        return self.sort in (Sort.SELF, Sort.CROSS)

    @property
    def slots(self) -> Mapping[str, Slot]:
        return self.found.slots

    @property
    def path(self) -> str:
        """Of the submodule that holds it."""
        return home_of(self.cut.nodes)

    def form_with(self, allowed: Iterable[str]) -> Form | None:
        """The formula with the faults that are meant. None if it cannot express one of them."""
        form: Any = self.form
        for each in self.found.faults:
            if form and each.cause.id in allowed:
                form = None if each.change is None else replace(form, **each.change)
        return form  # type: ignore[no-any-return]

    def findings(self, name: str) -> list[Finding]:
        return [replace(self.finding(each, name), picture=self.picture) for each in self.found.deviations]

    def finding(self, deviation: Deviation, name: str) -> Finding:
        place = line_of(deviation.cause, deviation.nodes or self.cut.nodes, self.path)
        return deviation.cause.seen(deviation.detail, deviation.evidence, [place], name)


def line_of(cause: Cause, nodes: Sequence[Node], path: str) -> Place:
    """The line of the operation that a cause is about, or else of the step's first one."""
    direction = -1 if "last" in cause.at else 1
    node = min(nodes, key=lambda node: (node.op not in cause.at, direction * node.index))
    return replace(node.place, path=path)


def home_of(nodes: Sequence[Node]) -> str:
    """A cast or a reshape at either end may belong to a neighbour."""
    return common_path(node.place.path for node in [each for each in nodes if each.op not in KEEPS_VALUES] or nodes)


def common_path(paths: Iterable[str]) -> str:
    return ".".join(commonprefix([path.split(".") for path in paths]))

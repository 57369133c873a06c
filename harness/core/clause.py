"""A clause is a plain function with a stable id, a one-sentence statement, a source and its needs."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from .causes import Finding
from .needs import Need as Need

ATTENTION = ("attention",)
ENCODERS = ("encoder_layer", "encoder")
DECODERS = ("decoder_layer", "decoder")
LAYERED = (*ENCODERS, *DECODERS, "transformer")
BLOCKS = (*ATTENTION, *LAYERED)
POSITIONAL = ("positional",)
MODEL = ("model",)
PARTS = ("norm", "feedforward")
KINDS = (*BLOCKS, *POSITIONAL, *MODEL, *PARTS)  # those that take a sentence
MODULE = ("module",)  # anything that can be called, whatever is known of its inside
ANY = (*KINDS, *MODULE)
MASK, ROTARY = ("mask",), ("rotary",)


class NotRun(Exception):
    """Raised by a clause that finds out only on the way that it does not apply. The message says why."""


class Broken(AssertionError):
    """Raised by a clause whose experiment fails, with the findings that say why."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(" ".join(f"{each.summary} {each.evidence}".strip() for each in findings))
        self.findings = findings


class Undecided(NotRun):
    """Raised by a clause that tried its experiment and cannot interpret the result. That is never a pass."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.summary)
        self.finding = finding


@dataclass(frozen=True)
class Clause:
    id: str
    statement: str
    source: str
    claims: tuple[int, ...]
    kinds: tuple[str, ...]
    needs: frozenset[Need]
    note: str | None
    slow: bool
    function: Callable[..., None]
    why: str = ""
    formula: str = ""
    met_in: str = ""


Function = TypeVar("Function", bound=Callable[..., Any])


def clause(
    id: str,
    *,
    source: str,
    why: str = "",
    formula: str = "",
    met_in: str = "",
    claims: Iterable[int] = (),
    kinds: tuple[str, ...] = (),
    needs: Iterable[Need] = (),
    note: str | None = None,
    slow: bool = False,
) -> Callable[[Function], Function]:
    """Attach metadata to a test. The first paragraph of its docstring is the statement.

    `why` says what goes wrong without it, and `met_in` where `impl/` meets it, as in "attention.py:attend".
    A clause with `kinds` takes `(subject, case)`; spec/hooks.py says how its file can bring further subjects.
    One without takes `impl`, the tutorial's package or a stand-in.
    `claims` are numbers of the tutorial's claims. `note` names the cause to report, as a note rather than a fault,
    when a module that never promised this behaviour fails the clause. A `slow` clause runs on one fixed case.
    """

    def attach(function: Function) -> Function:
        statement = " ".join(inspect.cleandoc(function.__doc__ or "").split("\n\n")[0].split())
        if not statement:
            raise ValueError(f"clause {id} needs a docstring that states it")
        vars(function)["clause"] = Clause(
            id, statement, source, tuple(claims), kinds, frozenset(needs), note, slow, function, why, formula, met_in
        )
        return function

    return attach


def clauses_in(module: ModuleType) -> list[Clause]:
    """The clauses of one file, in the order in which they are written."""
    return [value.clause for name, value in vars(module).items() if name.startswith("test_")]

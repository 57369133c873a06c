"""The module's own full pass, which is the oracle of its cache, its generation loop and its loss."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...calling.convention import UNBATCHED, Convention, Filler
from ...calling.hints import stated
from ...core.case import Case, future
from ...core.clause import NotRun
from ...core.compare import COARSE, difference
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS, Widen, leaves
from .names import CONTEXT

WORK_LIMIT = 1e9  # positions times parameters, for an input that a window or a context asks for


class NotOffered(NotRun):
    """The module has no such feature, so nothing is left unexercised."""


@dataclass
class Notes:
    """What the clauses have seen of how the module is used, for the report."""

    phrases: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)  # the arguments that got a value
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Passes:
    borrowed: Borrowed
    whole: Convention  # makes a full pass
    direct: Convention  # calls the module itself, without what `prepared` adds
    wrapper: Convention | None = None  # calls the module, where that gives only the loss of a part's full pass
    singly: bool = False  # it takes one token at a time, so its full pass is made of such calls
    left_source: bool = False  # it also takes a source, which is left out
    may_recur: bool = False  # it has layers that may compute a long input chunk by chunk
    notes: Notes = field(default_factory=Notes)

    def note(self, phrase: str, *passed: str) -> None:
        self.notes.phrases.append(phrase)
        self.notes.passed += passed

    @property
    def batch(self) -> int:
        return 1 if self.whole.layout == UNBATCHED else self.whole.sizes.batch

    @cached_property
    def numbers(self) -> list[tuple[str, int]]:
        """The whole numbers that the module states, with their names."""
        return list(stated(self.borrowed.module))

    @cached_property
    def context(self) -> int | None:
        return next((value for name, value in self.numbers if CONTEXT(name) and value > 0), None)

    @property
    def unread_masks(self) -> list[str]:
        return [name for name in self.direct.parameters if "mask" in name and name not in self.direct.channels]

    def case(self, length: int, seed: int = 0, batch: int | None = None) -> Case:
        sizes = replace(self.whole.sizes, batch=batch or self.batch, length=length)
        return self.causal(self.whole.case(seed, sizes))

    def causal(self, case: Case) -> Case:
        """Under a causal mask, if the module takes one."""
        length = case.sizes.length
        takes_one = any(each.pairs and each.site == "self" for each in self.whole.channels.values())
        return replace(case, pairs={"self": future(length, length)}) if takes_one else case

    def pads(self, stream: str) -> bool:
        sites = ("self",) if stream == "x" else ("source", "cross")
        return any(each.padding and each.site in sites for each in self.whole.channels.values())

    def full(self, case: Case) -> Tensor:
        """[batch, length, features], or [batch, 1, features] from a module that returns its last position only."""
        self.borrowed.reset()
        with Widen(), torch.no_grad():
            return by_position(self.whole(case), case)

    def affords(self, length: int) -> bool:
        return length * sum(each.numel() for each in self.borrowed.parameters) <= WORK_LIMIT

    def runs(self, case: Case) -> bool:
        try:
            self.full(case)
        except REFUSALS:
            return False
        return True

    def extends(self, case: Case, length: int) -> bool:
        """Whether the first positions keep their output when the rest is added, as a causal pass with fixed scales."""
        longer, shorter = self.full(case), self.full(prefix(case, length))
        return longer.shape[1] == 1 or same(longer[:, :length], shorter)


def same(actual: Tensor, expected: Tensor) -> bool:
    """Loose enough for a step in float32. The faults that are looked for here are a thousand times larger."""
    return difference(actual, expected) <= COARSE


def prefix(case: Case, length: int) -> Case:
    padding = {stream: mask[:, :length] if stream == "x" else mask for stream, mask in case.padding.items()}
    pairs = {site: mask[:length, :length] for site, mask in case.pairs.items()}
    return case.with_inputs(x=case.x[:, :length]).with_masks(padding, pairs)


def by_position(output: Tensor, case: Case) -> Tensor:
    if output.ndim == 2:
        return output[:, None]
    return output if len(output) == len(case.x) else output.transpose(0, 1)


def invoked(
    convention: Convention, case: Case, values: Mapping[str, Any], gradients: bool = False
) -> tuple[Tensor, Any]:
    """The main output and the whole result of a call with further arguments. The output is empty if it has none."""
    results = []

    def keeping(*args: Any, **kwargs: Any) -> Any:
        results.append(result := convention.function(*args, **kwargs))
        has_output = any(tensor.is_floating_point() and tensor.ndim > 1 for tensor in leaves(result))
        return result if has_output else torch.zeros(len(case.x), 0, 0)

    further = {name: Filler.of(value) for name, value in values.items()}
    with Widen(), torch.set_grad_enabled(gradients):
        output = replace(convention.given(further), function=keeping)(case)
    return by_position(output, case), results[-1]

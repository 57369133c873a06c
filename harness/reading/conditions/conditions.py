"""Hold a module to its own formula under other conditions than the short call in eval mode that it was read from."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...core.case import Case, Condition, Sizes, blocked
from ...core.causes import Cause, Finding
from ...core.compare import difference
from ...core.subject import Subject
from ...tracing.borrow import Borrowed, training
from ...tracing.ops import REFUSALS
from ...tracing.steady import Steady

CONDITIONAL = Cause(
    "call.depends-on-conditions",
    "{Under some conditions} it computes something else than on an ordinary call.",
    "Apart from dropout, the result should not depend on the mode, on `no_grad` or on the sizes of the input.",
    "Look for a branch on `self.training`, on the grad mode or on a size, and for a table that is too short.",
)
Formula = Callable[[Case], Tensor]


@contextlib.contextmanager
def applied(condition: Condition, borrowed: Borrowed) -> Iterator[None]:
    borrowed.reset()
    with (
        training(borrowed) if condition.in_training else contextlib.nullcontext(),
        torch.set_grad_enabled(condition.gradients),
    ):
        yield


def seen_under(condition: Condition, findings: Iterable[Finding]) -> list[Finding]:
    """The clauses are then run under that condition too."""
    return [replace(finding, condition=condition) for finding in findings]


@dataclass(frozen=True)
class Outcome:
    condition: Condition
    case: Case
    error: float = 0.0
    raised: BaseException | None = None
    is_random: bool = False  # whether it drew numbers of its own, so that a difference proves nothing


def modes(sizes: Sizes) -> list[Condition]:
    return [Condition("In training mode", sizes, True, True), Condition("Under no_grad", sizes)]


def odd_sizes(sizes: Sizes, heads: int, head_width: int, any_batch: bool, any_length: bool) -> list[Condition]:
    """Sizes of 1, and sizes that coincide."""
    batch, length, keys = sizes.batch, sizes.length, sizes.memory_length
    by_batch = {
        "With a batch of one": Sizes(1, length, keys),
        "With as many rows as heads": Sizes(heads, length, keys),
        "With as many rows as positions": Sizes(length, length, length if any_length else keys),
    }
    by_length = {
        "At length 1": Sizes(batch, 1, 1 if keys == length else keys),
        "With as many positions as heads": Sizes(batch, heads, heads),
        "With as many positions as a head has features": Sizes(2, head_width, head_width),
        "With as many keys as queries": Sizes(batch, length, length),
    }
    chosen = (by_batch if any_batch else {}) | (by_length if any_length else {})
    names = {own if any_batch else replace(own, batch=batch): name for name, own in reversed(chosen.items())}
    return [Condition(name, own, gradients=True) for own, name in reversed(names.items()) if own != sizes]


def cases_for(subject: Subject, condition: Condition, masked: bool) -> list[Case]:
    plain = subject.case(2, condition.sizes, masked=False)
    if not (masked and (subject.padded or subject.paired)):
        return [] if condition.sides else [plain]
    if condition.sides:
        return [replace(subject, sides=condition.sides, causal=False, paired=()).case(2, condition.sizes)]
    return [plain, subject.case(2, condition.sizes)]


def try_under(borrowed: Borrowed, subject: Subject, formula: Formula, condition: Condition, case: Case) -> Outcome:
    """Compared at the real positions, and where the formula gives a query any key."""
    before = _random_states()
    try:
        with applied(condition, borrowed), Steady() as steady:
            actual = subject.call(case).detach()
    except REFUSALS as error:
        return Outcome(condition, case, torch.inf, error)
    drew = steady.pools_batch or _random_states() != before
    with torch.no_grad():
        expected = formula(case)
    if "x" in case.padding and actual.shape == expected.shape and actual.shape[:2] == case.x.shape[:2]:
        actual, expected = (each[~blocked(case.padding["x"])] for each in (actual, expected))
    return Outcome(condition, case, difference(actual, expected), None, drew)


def _random_states() -> tuple[object, ...]:
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), str(np.random.get_state()[2:])  # type: ignore[index]


def departs(outcome: Outcome, where: str = "") -> Finding:
    masks = " with masks" * bool(outcome.case.padding or outcome.case.pairs)
    shapes = " and ".join(str(list(x.shape)) for x in outcome.case.inputs.values())
    amount = f"is off by {outcome.error:.2g}" if outcome.error < torch.inf else "is not finite, or has another shape"
    evidence = f"Observed on {shapes}{masks}: the output {amount}{f', first in {where}' * bool(where)}."
    return CONDITIONAL.seen(outcome.condition.name, evidence)

"""What needs no formula: a module runs in training, gives the same under no_grad, and keeps the future hidden."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...calling.convention import Convention
from ...core.case import Case, Condition
from ...core.causes import Finding
from ...core.compare import EXACT
from ...core.subject import Subject
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS
from ..crashes import own_mistake
from ..leaks import READS_AHEAD, first_leak, sees_the_future, steadily
from ..subject import widened
from ..wiring.reading import Reading
from .conditions import applied, departs, seen_under, try_under
from .layers import formula_of


def looks_causal(borrowed: Borrowed, reading: Reading) -> bool:
    case = reading.convention.case()
    return (
        _answers_everywhere(reading)
        and len(case.inputs) < 3
        and not sees_the_future(borrowed, reading.convention, case)
    )


def stress_whole(borrowed: Borrowed, reading: Reading, conditions: list[Condition], causal: bool) -> Iterator[Finding]:
    if reading.kind == "positional" or (formula_of(reading) and not reading.ends):
        return  # the formula covers all of it
    convention = reading.convention
    for condition in conditions:
        case = convention.case(2, condition.sizes)
        with contextlib.suppress(*REFUSALS):
            yield from seen_under(condition, _same_as_ordinarily(borrowed, convention, condition, case))
            with applied(condition, borrowed):
                leaks = (
                    causal and _answers_everywhere(reading) and sees_the_future(borrowed, convention, case, fresh=False)
                )
            if leaks:
                always = sees_the_future(borrowed, convention, convention.case())
                evidence = "Observed: other words at the end change the output before them."
                detail, places = (
                    "" if always else f"{condition.name}, an output",
                    first_leak(borrowed, convention, case),
                )
                yield replace(READS_AHEAD.seen(detail, evidence, places), condition=condition)
                return


def _answers_everywhere(reading: Reading) -> bool:
    output = reading.whole.output.value
    return output.ndim == 3 and output.shape[1] == reading.convention.sizes.length


def _same_as_ordinarily(
    borrowed: Borrowed, convention: Convention, condition: Condition, case: Case
) -> Iterator[Finding]:
    """In training a head may return something else on purpose, so there it only has to run."""
    if condition.in_training:
        with applied(condition, borrowed):
            yield from own_mistake(borrowed, convention, case, fresh=False)
    elif not condition.gradients and condition.sizes == convention.sizes or len(case.x) == case.sizes.length:
        subject = Subject(borrowed.module, "model", widened(convention), {})
        outcome = try_under(borrowed, subject, partial(_ordinary, borrowed, convention), condition, case)
        if outcome.error > 1000 * EXACT and not (outcome.raised or outcome.is_random):
            yield departs(outcome)


def _ordinary(borrowed: Borrowed, convention: Convention, case: Case) -> Tensor:
    """With gradients on, and row by row where there are as many rows as positions."""
    batch = len(case.x)
    groups = [[row] for row in range(batch)] if batch == case.sizes.length else [list(range(batch))]
    with torch.enable_grad():
        return torch.cat([steadily(borrowed, convention, case.rows(rows)) for rows in groups])

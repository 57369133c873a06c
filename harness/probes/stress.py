"""Run the layers, the positions and the whole model under each condition, and say what that covers."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..calling.calls import runs_at
from ..calling.convention import UNBATCHED
from ..core.case import Case, Sizes
from ..core.causes import Finding
from ..core.compare import EXACT, tolerance_for
from ..core.subject import Subject
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS
from ..wiring.encodings import Encoding
from ..wiring.formula import design_of, slots_of
from ..wiring.reading import Reading
from .conditions import Condition, Formula, Outcome, cases_for, departs, modes, odd_sizes, try_under
from .crashes import own_mistake
from .departures import explain, read_again, with_what_length_shows
from .leaks import READS_AHEAD, first_leak, sees_the_future, steadily, with_other_ending
from .masks.read import Masks
from .sizes import lengths_to_try
from .subject import knows_places, layers_subject, widened

SMALL = 1_000_000  # parameters; a larger module gets one long call instead of several


@dataclass(frozen=True)
class Stressed:
    reading: Reading  # with what only a long input shows
    findings: tuple[Finding, ...]
    longest: int
    causal: bool  # as its output shows
    not_exercised: tuple[str, ...] = ()


def stress(borrowed: Borrowed, reading: Reading, masks: Masks, any_length: bool, faults: list[Finding]) -> Stressed:
    """`faults` holds the findings so far. One that mixes rows or positions would show again everywhere."""
    convention = masks.convention
    sizes, layers = convention.sizes, layers_subject(borrowed, reading, masks)
    if any(each.severity == "fault" and not each.cause.local for each in faults) or convention.is_size_bound:
        return Stressed(reading, (), sizes.length, layers.causal, ("other modes and sizes",))
    any_batch = convention.layout != UNBATCHED and runs_at(borrowed, convention, replace(sizes, batch=sizes.batch + 1))
    features = next((part.inside.features for part in reading.attentions if part.inside), None)
    heads, head_width = (features.heads, features.layout.q.columns.index.shape[2]) if features else (1, 1)
    conditions = [*modes(sizes), *odd_sizes(sizes, heads, head_width, any_batch, any_length)]
    small = sum(each.numel() for each in borrowed.parameters) < SMALL
    reading, long, when_long = _on_long_input(borrowed, reading, masks, any_length, any_batch, small)
    conditions = [each for each in conditions if each.sizes.length <= long.sizes.length]
    findings: list[Finding] = []
    sides = [
        Condition(f"With padding {where}", sizes, sides=(side,))
        for side, where in (("left", "on the left"), ("inner", "in the middle"))
        if side in masks.sides
    ]
    outcomes = list(_held_to_formula(borrowed, reading, masks, conditions + sides * (not knows_places(reading))))
    for outcome in (each for each in outcomes if not each.is_random and not findings):
        call = reading.body(convention)
        findings += explain(borrowed, reading, call, outcome, read_again(borrowed, reading, call, outcome))
    findings = findings or when_long  # the long call is also one of a single row, under no_grad
    for encoding in reading.encodings.values() if not findings else ():
        findings += _stress_positions(borrowed, encoding, conditions, long)
    causal = layers.causal or (not reading.is_whole and _looks_causal(borrowed, reading, masks))
    if not any(each.severity == "fault" for each in findings):
        findings += _stress_whole(
            borrowed, reading, masks, [*conditions, *[long] * (small or not reading.is_whole)], causal
        )
    random = ("the formula in training mode, where it draws random numbers of its own",)
    return Stressed(
        reading, tuple(findings), long.sizes.length, causal, random * any(each.is_random for each in outcomes)
    )


def _formula(reading: Reading) -> Formula | None:
    """What the layers compute, with their faults."""
    design = reading.wiring and design_of(reading.wiring, {cause.id for cause in reading.faults})
    if not (design and reading.wiring):
        return None
    weights = {role: slot.read() for role, slot in slots_of(reading.wiring).items()}
    return lambda case: design(weights, case)


def _held_to_formula(
    borrowed: Borrowed, reading: Reading, masks: Masks, conditions: list[Condition]
) -> Iterator[Outcome]:
    """The calls on which the layers leave it. If an ordinary call does, the clauses report that."""
    formula, subject, tolerance = (
        _formula(reading),
        layers_subject(borrowed, reading, masks),
        tolerance_for(reading.error),
    )
    if formula is None:
        return
    ordinary = Condition("Ordinarily", subject.sizes, gradients=True)
    expected: dict[tuple[object, ...], Tensor] = {}

    def remembered(case: Case) -> Tensor:
        key = case.sizes, *(each.numpy().tobytes() for each in (*case.padding.values(), *case.pairs.values()))
        return expected[key] if key in expected else expected.setdefault(key, formula(case))

    for condition in ordinary, *conditions:
        for case in cases_for(subject, condition, masks.heard):
            outcome = try_under(borrowed, subject, remembered, condition, case)
            if outcome.error > tolerance and condition is ordinary:
                return
            if outcome.error > tolerance and not (
                outcome.raised and 1 in (case.sizes.batch, case.sizes.length) and not case.padding
            ):
                yield outcome
                break


def _on_long_input(
    borrowed: Borrowed, reading: Reading, masks: Masks, any_length: bool, any_batch: bool, small: bool
) -> tuple[Reading, Condition, list[Finding]]:
    """The longest input that the module takes, up to the limit."""
    convention, sizes = masks.convention, masks.convention.sizes
    subject, formula = layers_subject(borrowed, reading, masks), _formula(reading)
    batch = 1 if any_batch and runs_at(borrowed, convention, replace(sizes, batch=1)) else sizes.batch
    stretches = any_length or ("memory" in convention.widths and not convention.shapes)
    for length in lengths_to_try(borrowed, sizes.memory_length) if stretches else ():
        long = Condition(f"At length {length}", Sizes(batch, length if any_length else sizes.length, length))
        if formula is None:
            if runs_at(borrowed, convention, long.sizes):
                return reading, long, []
        elif not (outcome := try_under(borrowed, subject, formula, long, subject.case(2, long.sizes, False))).raised:
            reading, findings = _explain_long(borrowed, reading, masks, outcome, adopt=True)
            if not findings and masks.heard and subject.padded and (small or subject.causal):
                last = {s: (torch.arange(n := long.sizes.of(s)) == n - 1).expand(batch, -1) for s in subject.padded}
                outcome = try_under(
                    borrowed, subject, _formula(reading) or formula, long, outcome.case.with_masks(last)
                )
                reading, findings = _explain_long(borrowed, reading, masks, outcome, adopt=False)
            return reading, long, findings
    return reading, Condition("", sizes), []


def _explain_long(
    borrowed: Borrowed, reading: Reading, masks: Masks, outcome: Outcome, adopt: bool
) -> tuple[Reading, list[Finding]]:
    if outcome.error <= tolerance_for(reading.error) or outcome.is_random:
        return reading, []
    call = reading.body(masks.convention)
    again = read_again(borrowed, reading, call, outcome)
    if again and adopt:
        reading = with_what_length_shows(reading, again)
    return reading, explain(borrowed, reading, call, outcome, again)


def _stress_positions(
    borrowed: Borrowed, encoding: Encoding, conditions: list[Condition], long: Condition
) -> Iterator[Finding]:
    positions = encoding.positions
    if any(each.severity != "variant" for each in encoding.findings):
        return
    subject = Subject(borrowed.module, "positional", widened(encoding.call), {"x": encoding.width})
    known = positions.table[0]

    def formula(case: Case) -> Tensor:
        length = case.sizes.length
        table = positions.fit.form(length, encoding.width) if positions.fit else known[:length]
        if len(table) < length:  # learned, so its further rows are known from nowhere else
            table = torch.cat([table, steadily(borrowed, subject, case.map_inputs(torch.zeros_like))[0, len(table) :]])
        if positions.learned and len(table.unique(dim=0)) < length:
            return table * torch.nan
        return table.expand_as(case.x) if positions.returns_table else case.x * positions.scale + table

    subject.call = lambda case: widened(encoding.call)(case).expand_as(case.x)
    for condition in *conditions, long:
        case = subject.case(2, condition.sizes).map_inputs(lambda x: x / max(abs(positions.scale), 1) / 4)
        outcome = try_under(borrowed, subject, formula, condition, case)
        if outcome.error > 1e-3 + 4 * positions.rounding and not (outcome.raised or outcome.is_random):
            yield replace(departs(outcome, "the positions"), places=[positions.place], stages=["positions"])
            return


def _looks_causal(borrowed: Borrowed, reading: Reading, masks: Masks) -> bool:
    case = masks.convention.case()
    everywhere = reading.whole.output.value.shape[:2] == case.x.shape[:2] and len(case.inputs) < 3
    return everywhere and not sees_the_future(borrowed, masks.convention, case)


def _stress_whole(
    borrowed: Borrowed, reading: Reading, masks: Masks, conditions: list[Condition], causal: bool
) -> Iterator[Finding]:
    """What needs no formula: it runs, it gives the same under no_grad, rows stay apart and the future stays hidden."""
    convention = masks.convention
    if _formula(reading) and not reading.ends:
        return
    subject = Subject(borrowed.module, "model", widened(convention), {})
    everywhere = reading.whole.output.value.ndim == 3 and reading.whole.output.value.shape[1] == convention.sizes.length

    def row_by_row(case: Case) -> Tensor:
        with torch.enable_grad():
            rows = [[row] for row in range(len(case.x))] if len(case.x) == case.sizes.length else [range(len(case.x))]
            return torch.cat([steadily(borrowed, convention, case.rows(each)) for each in rows])

    for condition in conditions:
        case = convention.case(2, condition.sizes)
        with contextlib.suppress(*REFUSALS):
            if condition.in_training:
                with condition.applied(borrowed):
                    yield from own_mistake(borrowed, convention, case, fresh=False)
            elif condition.sizes in (convention.sizes, replace(convention.sizes, batch=case.sizes.length)):
                outcome = try_under(borrowed, subject, row_by_row, condition, case)
                yield from [departs(outcome)] * (
                    outcome.error > 1000 * EXACT and not (outcome.raised or outcome.is_random)
                )
            with condition.applied(borrowed):
                leaks = causal and everywhere and sees_the_future(borrowed, convention, case, fresh=False)
            if leaks:
                ordinary = sees_the_future(borrowed, convention, convention.case())
                places = first_leak(borrowed, convention, case, with_other_ending(case, case.sizes.length * 3 // 4))
                evidence = "Observed: other words at the end change the output before them."
                yield READS_AHEAD.seen("" if ordinary else f"{condition.name}, an output", evidence, places)
                return

"""Hold the layers to their formula under each condition."""

from collections.abc import Iterator

from torch import Tensor

from ...core.case import Case, Condition
from ...core.compare import tolerance_for
from ...core.evidence import Evidence
from ...core.subject import Subject
from ...tracing.borrow import Borrowed
from ..masks.read import Masks
from ..subject import knows_places, layers_subject
from ..wiring.formula import design_of, slots_of
from ..wiring.reading import Reading
from .conditions import Formula, Outcome, cases_for, seen_under, try_under
from .departures import explain, read_again

SIDES = {"left": "With padding on the left", "inner": "With padding in the middle"}
AT_RANDOM = "the formula in training mode, where it draws random numbers of its own"


def formula_of(reading: Reading) -> Formula | None:
    """What the layers compute, with their faults."""
    design = reading.wiring and design_of(reading.wiring, {cause.id for cause in reading.faults})
    if not (design and reading.wiring):
        return None
    weights = {role: slot.read() for role, slot in slots_of(reading.wiring).items()}
    return lambda case: design(weights, case)


def stress_layers(borrowed: Borrowed, reading: Reading, masks: Masks, conditions: list[Condition]) -> Evidence:
    """The first departure that has a cause."""
    subject, formula = layers_subject(borrowed, reading, masks), formula_of(reading)
    if formula is None:
        return Evidence()
    formula, tolerance = _remembering(formula), tolerance_for(reading.error)

    def departures(condition: Condition) -> Iterator[Outcome]:
        outcomes = (
            try_under(borrowed, subject, formula, condition, case)
            for case in cases_for(subject, condition, masks.heard)
        )
        return (each for each in outcomes if each.error > tolerance and not _crashes_at_one(each))

    if any(departures(Condition("Ordinarily", subject.sizes, gradients=True))):
        return Evidence()  # the clauses report that
    not_exercised: tuple[str, ...] = ()
    for outcome in (each for condition in conditions + _sides(subject, reading) for each in departures(condition)):
        if outcome.is_random:
            not_exercised = (AT_RANDOM,)
        elif findings := explain(borrowed, reading, outcome, read_again(borrowed, reading, outcome)):
            return Evidence(tuple(seen_under(outcome.condition, findings)))
    return Evidence(not_exercised=not_exercised)


def _sides(subject: Subject, reading: Reading) -> list[Condition]:
    """Layers that know of places may count them from the first word, so no formula holds them to such padding."""
    sides = [] if knows_places(reading) else [side for side in SIDES if side in subject.sides]
    return [Condition(SIDES[side], subject.sizes, sides=(side,)) for side in sides]


def _crashes_at_one(outcome: Outcome) -> bool:
    """The probe of sizes has named that already."""
    sizes = outcome.case.sizes
    return bool(outcome.raised) and 1 in (sizes.batch, sizes.length) and not outcome.case.padding


def _remembering(formula: Formula) -> Formula:
    """Several conditions share a case, whose inputs follow from its sizes."""
    results: dict[tuple[object, ...], Tensor] = {}

    def remembered(case: Case) -> Tensor:
        key = case.sizes, *(mask.numpy().tobytes() for mask in (*case.padding.values(), *case.pairs.values()))
        if key not in results:
            results[key] = formula(case)
        return results[key]

    return remembered

"""Load a snapshot's weights into another module, and make its calls again.

This is the one comparison behind `verify`, `compare` and `transfer`.
"""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.compare import COARSE, EXACT, difference
from ..tracing.ops import REFUSALS, describe
from . import calls, conventions, matching
from .examples import are_alike
from .matching import Fit
from .side import Side
from .snapshot import Snapshot
from .trials import INPUTS, MASKS, Trial, masks_in, source_padding_sites, spread

# After a rounded constant, one ReLU on the other side of zero moves a gradient by about 1%.
COARSE_GRADIENT = 0.05


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    tolerance: float
    error: float = 0.0  # of the output
    problem: str = ""  # how the output or a gradient differs
    raised: bool = False

    @property
    def differs(self) -> bool:
        return self.error > self.tolerance


@dataclass(frozen=True)
class Comparison:
    snapshot: Snapshot
    side: Side
    fit: Fit
    outcomes: Sequence[Outcome] = ()
    skipped: Sequence[Trial] = ()
    first: str | None = None  # the stage whose result differs first
    steps: dict[str, float] = field(default_factory=dict)  # each stage's own error
    merged: Sequence[str] = ()  # weights that were separate and are now shared
    like: dict[str, str] = field(default_factory=dict)  # for the key of a layer that was left out, the kept one's

    @property
    def failed(self) -> list[Outcome]:
        return sorted((each for each in self.outcomes if each.problem), key=lambda each: not each.differs)

    @property
    def agrees(self) -> bool:
        return bool(self.outcomes) and not self.failed

    @property
    def lost(self) -> list[str]:
        """The inputs and masks that the module does not take."""
        return [
            *dict.fromkeys(what for trial in self.skipped if not trial.given for what in _lacking(self.side, trial))
        ]


def compared(snapshot: Snapshot, side: Side, fits: Sequence[Fit], rounding: float = 0.0) -> Comparison:
    """Under the first fit with which all calls agree; failing that, under the first that is usable, or just the first.

    `rounding` is allowed on top, for constants in half precision.
    """
    usable = [fit for fit in fits if not fit.misfits]
    if not usable:
        return Comparison(snapshot, side, fits[0])
    for fit in usable:
        if (comparison := _replayed(snapshot, side, fit, rounding)).agrees:
            return comparison
    return _located(_replayed(snapshot, side, usable[0], rounding) if len(usable) > 1 else comparison)


def _replayed(snapshot: Snapshot, side: Side, fit: Fit, rounding: float) -> Comparison:
    matching.load(snapshot.weights, fit.slots)
    rounded = [theirs or ours for theirs, ours in zip(snapshot.facts.rounded, side.rounded, strict=True)]
    same_cut = side.has_ends and sorted(snapshot.facts.stages) == sorted(side.stages)
    outcomes, skipped = [], []
    for trial, expected in snapshot.trials:
        if trial.layers and not same_cut:
            continue
        noise = COARSE + rounding if rounded[trial.layers] or rounding else EXACT
        takes = _takes_the_example(snapshot, side) if trial.given else _takes(side, trial)
        if takes and (outcome := outcome_of(side, trial, expected, fit, noise)):
            outcomes.append(outcome)
        else:
            skipped.append(trial)
    now = calls.steps(side) if fit.by_role and snapshot.steps else {}
    steps = {stage: _gap(now[stage], snapshot.steps[stage]) for stage in now if stage in snapshot.steps}
    return Comparison(snapshot, side, fit, outcomes, skipped, steps=steps)


def _lacking(side: Side, trial: Trial) -> list[str]:
    widths = side.convention.widths
    inputs = [INPUTS[stream] for stream in trial.case.inputs if stream not in widths]
    return inputs or [MASKS[mask] for mask in masks_in(spread(trial.case, widths)) if mask not in side.masks]


def _takes_the_example(snapshot: Snapshot, side: Side) -> bool:
    """Under another layout or mask the same tensors mean something else."""
    if side.is_by_example:
        return True
    if not (side.given and are_alike(snapshot.example, side.analysis.hints.example)):
        return False
    with contextlib.suppress(*REFUSALS):
        return snapshot.facts.calling == conventions.calling(side) | conventions.returned(side, snapshot.plain)
    return False


def _takes(side: Side, trial: Trial) -> bool:
    if _lacking(side, trial) or (trial.only and len(source_padding_sites(side.convention)) < 2):
        return False
    return not side.takes_lengths or all((mask.int().diff() >= 0).all() for mask in trial.case.padding.values())


def outcome_of(side: Side, trial: Trial, expected: calls.Results, fit: Fit, noise: float) -> Outcome | None:
    """None where the module draws random numbers of its own in training."""
    gradients = {key: value for key, value in expected.items() if key.startswith("gradient/")}
    outcome = Outcome(trial, trial.slack * noise, math.inf)
    try:
        actual = calls.run(side, replace(trial, gradients=bool(gradients)), fit.slots)
    except REFUSALS as error:
        return replace(outcome, problem=f"it raises {describe(error)}", raised=True)
    if not actual:
        return None
    got, wanted = actual["output"], expected["output"]
    if got.shape != wanted.shape:
        return replace(outcome, problem=f"the output has shape {list(got.shape)}, not {list(wanted.shape)}.")
    outcome = replace(outcome, error=_gap(got, wanted))
    if not outcome.differs:
        return replace(outcome, problem=_gradient_problem(actual, gradients, noise > EXACT))
    amount = f"differs by {outcome.error:.2g} of its largest entry"
    return replace(
        outcome, problem=f"the output {amount if outcome.error < math.inf else 'is finite in other places'}."
    )


def _gradient_problem(actual: calls.Results, expected: calls.Results, rounded: bool) -> str:
    """Each by its own size, but for those that are zero apart from noise, like the key bias's."""
    if expected.keys() - actual.keys():
        return "the backward pass no longer runs."
    sizes = {key: float(value.nan_to_num(0, 0, 0).norm()) for key, value in expected.items()}
    floor = 1e-3 * max(sizes.values(), default=0)
    for key in reversed(expected):  # in the order of the backward pass
        gap = float((_finite(actual[key], expected[key]) - expected[key].nan_to_num(0, 0, 0)).norm())
        if not gap <= (COARSE_GRADIENT if rounded else 100 * EXACT) * max(sizes[key], floor):
            return f"the output is the same, but not the gradient of {key.removeprefix('gradient/')}."
    return ""


def _located(comparison: Comparison) -> Comparison:
    if not any(each.differs for each in comparison.outcomes):
        return comparison
    merged = matching.lost(comparison.snapshot.weights, comparison.fit.slots)
    return replace(comparison, first=_first_stage(comparison), merged=merged)


def _first_stage(comparison: Comparison) -> str | None:
    side, results = comparison.side, {trial.name: kept for trial, kept in comparison.snapshot.trials}
    if side.reading.kind == "positional":
        return "positions"
    staged = [each for each in comparison.outcomes if each.trial.staged]
    for outcome in staged:
        try:
            actual = calls.stages(side, outcome.trial)
        except REFUSALS:
            return None
        for key, expected in results[outcome.trial.name].items():
            if key in actual and _gap(actual[key], expected) > outcome.tolerance:
                name = key.removeprefix("stage/")
                return f"{name}, at `{side.stages[name]}`" if side.stages.get(name) else name
    layers = [not each.differs for each in staged if each.trial.layers]
    return "the head" if layers and all(layers) and staged[0].differs else None


def _finite(actual: Tensor, expected: Tensor) -> Tensor:
    """Zero where neither is finite, so that a recorded NaN equals a NaN and nothing else."""
    return torch.where(expected.isfinite(), actual, torch.where(actual.isfinite(), math.nan, 0.0))


def _gap(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return difference(_finite(actual, expected), expected.nan_to_num(0, 0, 0))

"""Replay a snapshot's trials on another module, and say what differs first and why."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.causes import one_per_cause
from ..core.compare import COARSE, EXACT, difference
from ..probes.parameters import SHARED
from ..reports.wording import count, location, some
from ..tracing.ops import REFUSALS, describe
from . import roles
from .result import CONVENTION, NOT_CHECKED, Row
from .snapshot import Facts, Snapshot
from .specimen import Specimen
from .trials import INPUTS, MASKS, Trial, masks_in, source_padding_sites, spread

# After a rounded constant, one ReLU on the other side of zero moves a gradient by about 1%.
COARSE_GRADIENT = 0.05
CHANGED = "Changed"


@dataclass
class Comparison:
    snapshot: Snapshot
    specimen: Specimen
    slots: roles.Slots
    rounding: float = 0.0  # allowed on top, for constants in half precision
    compared: list[tuple[Trial, dict[str, Tensor]]] = field(default_factory=list)
    lost: dict[str, None] = field(default_factory=dict)  # masks and inputs that the module no longer takes
    skipped: list[str] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)  # how they differ, by the trial's name
    gradients: dict[str, str] = field(default_factory=dict)
    error: float = 0.0

    def __post_init__(self) -> None:
        facts, specimen = self.snapshot.facts, self.specimen
        same_cut = specimen.has_ends and sorted(facts.stages) == sorted(specimen.paths)
        trials = [pair for pair in self.snapshot.trials if (same_cut or not pair[0].layers) and self._takes(pair[0])]
        self.rounded = list(facts.rounded)
        for trial in {trial.layers: trial for trial, _ in reversed(trials)}.values():
            try:
                self.rounded[trial.layers] |= specimen.is_rounded(specimen.trace(trial))
            except REFUSALS:
                continue  # the replay below reports it
        for trial, expected in trials:
            self._replay(trial, expected)

    def _takes(self, trial: Trial) -> bool:
        specimen, case = self.specimen, trial.case
        if streams := [INPUTS[stream] for stream in case.inputs if stream not in specimen.convention.widths]:
            self.lost |= dict.fromkeys(streams)
        elif masks := [m for m in masks_in(spread(case, specimen.convention.widths)) if m not in specimen.masks]:
            self.lost |= dict.fromkeys(MASKS[mask] for mask in masks)
        elif trial.only and len(source_padding_sites(specimen.convention)) < 2:
            pass  # one argument does for both now
        elif not specimen.by_lengths or all((mask.int().diff() >= 0).all() for mask in case.padding.values()):
            return True
        self.skipped.append(trial.name)
        return False

    def _tolerance(self, trial: Trial) -> float:
        return trial.slack * (COARSE + self.rounding if self.rounded[trial.layers] else EXACT)

    def _replay(self, trial: Trial, expected: dict[str, Tensor]) -> None:
        self.compared.append((trial, expected))
        keys = [key for key in expected if trial.gradients and key.startswith("gradient/")]
        try:
            actual = self.specimen.run(replace(trial, gradients=bool(keys)), self.slots)
        except REFUSALS as error:
            self.outputs[trial.name] = f"it raises {describe(error)}"
            return
        got, wanted = actual["output"], expected["output"]
        if got.shape != wanted.shape:
            self.outputs[trial.name] = f"the output has shape {list(got.shape)}, not {list(wanted.shape)}."
        elif (gap := _gap(got, wanted)) > self._tolerance(trial):
            amount = f"differs by {gap:.2g} of its largest entry" if math.isfinite(gap) else "is finite in other places"
            self.outputs[trial.name] = f"the output {amount}."
        else:
            self.error = max(self.error, gap / trial.slack)
            self._compare_gradients(trial, actual, {key: expected[key] for key in keys})

    def _compare_gradients(self, trial: Trial, actual: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
        """Each by its own size, but for those that are zero apart from noise, like the key bias's."""
        if expected.keys() - actual.keys():
            self.gradients[trial.name] = "the backward pass no longer runs."
            return
        sizes = {key: float(value.nan_to_num(0, 0, 0).norm()) for key, value in expected.items()}
        floor = 1e-3 * max(sizes.values(), default=0)
        for key in reversed(expected):  # in the order of the backward pass
            gap = float((_finite(actual[key], expected[key]) - expected[key].nan_to_num(0, 0, 0)).norm())
            if not gap <= (COARSE_GRADIENT if self.rounded[trial.layers] else 100 * EXACT) * max(sizes[key], floor):
                name = key.removeprefix("gradient/")
                self.gradients[trial.name] = f"the output is the same, but not the gradient of {name}."
                return

    @property
    def agreement(self) -> Row:
        return "Compared", f"{count(len(self.compared), 'call')}, whose outputs agree to {max(self.error, 1e-16):.0e}."

    def differences(self) -> Iterator[Row]:
        for name, what in [*self.outputs.items(), *self.gradients.items()][:1]:
            total = len(self.outputs) + len(self.gradients)
            yield CHANGED, f"{total} of {count(len(self.compared), 'call')}. With {name}, {what}"
        if self.outputs and (stage := self._first_stage()):
            yield "First in", stage
        is_named = any(finding.cause is SHARED for finding in self.specimen.findings)
        if self.outputs and not is_named and (tied := [key for key in self.slots if not self._holds(key)]):
            yield "Cause", f"Weights that were separate are now shared: {some(tied, 3)}."

    def _holds(self, key: str) -> bool:
        """Of two weights that are loaded into one parameter, only the later stays."""
        loaded = self.snapshot.weights[key].double()
        return _gap(self.slots[key].read().reshape(loaded.shape), loaded) == 0

    def _first_stage(self) -> str | None:
        specimen = self.specimen
        if specimen.reading.kind == "positional":
            return "positions"
        paths = specimen.paths
        staged = [pair for pair in self.compared if pair[0].staged]
        for trial, expected in staged:
            try:
                actual = specimen.stages(trial, specimen.trace(trial))
            except REFUSALS:
                return None
            for key in (key for key in expected if key.startswith("stage/") and key in actual):
                if _gap(actual[key], expected[key]) > self._tolerance(trial):
                    name = key.removeprefix("stage/")
                    return f"{name}, at `{paths[name]}`" if paths.get(name) else name
        layers = [trial.name not in self.outputs for trial, _ in staged if trial.layers]
        return "the head" if layers and all(layers) and staged[0][0].name in self.outputs else None

    def conventions(self) -> Iterator[Row]:
        facts, specimen = self.snapshot.facts, self.specimen
        plain = self.snapshot.trials[0][0]
        whole = next((trial for trial, _ in self.compared if not trial.layers), None)
        try:
            now = specimen.calling(whole) if whole else facts.calling
        except REFUSALS:
            return
        for what in {**facts.calling, **now}:
            before, after = facts.calling.get(what, "none"), now.get(what, "none")
            if before != after and (what != "result" or whole is plain):
                yield CONVENTION, f"The {what} was {before}. It is now {after}."

    def gaps(self) -> Iterator[Row]:
        if self.skipped:
            yield NOT_CHECKED, f"{count(len(self.skipped), 'call')} that it no longer takes: {some(self.skipped, 3)}."


def causes(facts: Facts, specimen: Specimen) -> Iterator[Row]:
    """Findings that have come or gone, and options that have changed."""
    for finding in one_per_cause(map(replace, specimen.findings)):
        if finding.severity != "note" and _nameless(facts.findings.get(finding.id, "")) != _nameless(finding.summary):
            where = [f"At {location(place.file, place.line)}" for place in finding.places if place.file][:1]
            yield "Cause", "\n".join([f"{finding.id}: {finding.summary}", *where])
    for id in sorted(facts.findings.keys() - {finding.id for finding in specimen.findings}):
        yield "No longer", f"{id}: {facts.findings[id]}"
    options = specimen.options()
    gone, come = [x for x in facts.options if x not in options], [x for x in options if x not in facts.options]
    if gone or come:
        yield "Options", "; ".join(f"{when} {', '.join(own)}" for when, own in (("was", gone), ("is", come)) if own)


def new_faults(facts: Facts, specimen: Specimen) -> list[str]:
    return [each.id for each in specimen.findings if each.severity == "fault" and each.id not in facts.findings]


def _nameless(summary: str) -> str:
    return re.sub("`[^`]*`", "", summary)


def _finite(actual: Tensor, expected: Tensor) -> Tensor:
    """Zero where neither is finite, so that a recorded NaN equals a NaN and nothing else."""
    return torch.where(expected.isfinite(), actual, torch.where(actual.isfinite(), math.nan, 0.0))


def _gap(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return math.inf
    return difference(_finite(actual, expected), expected.nan_to_num(0, 0, 0))

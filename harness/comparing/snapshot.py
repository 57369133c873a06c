"""A snapshot is what a module did with known weights: the content of a baseline."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..calling.channel import ATTEND, BLOCKED
from ..core.compare import EXACT, difference
from ..reports.wording import some
from ..tracing.ops import REFUSALS, describe
from . import roles
from .result import NOT_CHECKED, Row, Unusable
from .specimen import Specimen
from .trials import Trial


@dataclass
class Facts:
    name: str
    torch: str
    by_role: bool
    weights: dict[str, roles.Address | None]
    frozen: list[str]
    inputs: dict[str, str]
    arguments: list[str]
    booleans: list[str]  # the arguments that take a boolean mask
    calling: dict[str, str]
    options: list[str]
    stages: list[str]
    findings: dict[str, str]  # faults and variants: the summary by the cause's id
    rounded: list[bool]  # whether a rounded constant takes part: in the whole, and in the layers alone
    drops: float | None
    gaps: list[str]  # what could not be recorded


@dataclass
class Snapshot:
    facts: Facts
    weights: dict[str, Tensor]
    trials: list[tuple[Trial, dict[str, Tensor]]]

    @property
    def gaps(self) -> list[Row]:
        return [(NOT_CHECKED, gap) for gap in self.facts.gaps]


def slots_of(specimen: Specimen) -> roles.Slots:
    return roles.by_name(specimen.borrowed) if specimen.roles is None else specimen.roles


def frozen_in(slots: roles.Slots, specimen: Specimen) -> list[str]:
    frozen = set(specimen.borrowed.frozen)
    return [key for key, slot in slots.items() if frozen.intersection(slot.parameters)]


def take(specimen: Specimen, dtype: torch.dtype) -> Snapshot:
    """With the weights that the specimen holds now, which `dtype` must hold exactly."""
    slots, rounded = slots_of(specimen), [False, False]
    done: dict[str, tuple[Trial, dict[str, Tensor]]] = {}
    refused: dict[str, str] = {}
    for trial in specimen.trials():
        if trial.name in done:
            continue
        try:
            done[trial.name] = trial, specimen.run(trial, slots)
        except REFUSALS as error:
            refused[trial.name] = f"The call with {trial.name}, which raises {describe(error)}"
            continue
        if trial.staged:
            trace = specimen.trace(trial)
            done[trial.name][1].update(specimen.stages(trial, trace))
            rounded[trial.layers] |= specimen.is_rounded(trace)
    if not ("no mask" in done and done["no mask"][1]["output"].isfinite().all()):
        raise Unusable(f"{specimen.name} gives no finite output on a plain call, so there is nothing to compare with.")
    plain, results = done["no mask"]
    facts = Facts(
        name=specimen.name,
        torch=str(torch.__version__),
        by_role=specimen.roles is not None,
        weights=roles.addresses(slots, specimen.borrowed),
        frozen=frozen_in(slots, specimen),
        inputs=specimen.inputs(),
        arguments=list(specimen.convention.parameters),
        booleans=[name for name, each in specimen.convention.channels.items() if each.code in (BLOCKED, ATTEND)],
        calling=specimen.calling(plain),
        options=specimen.options(),
        stages=list(specimen.paths),
        findings={each.id: each.summary for each in reversed(specimen.findings) if each.severity != "note"},
        rounded=rounded,
        drops=specimen.drops(plain),
        gaps=[gap for name, gap in refused.items() if name not in done] + _gaps(specimen, plain, results),
    )
    weights = {key: slot.read().squeeze().to(dtype, copy=True) for key, slot in slots.items()}
    return Snapshot(facts, weights, list(done.values()))


def _gaps(specimen: Specimen, plain: Trial, results: dict[str, Tensor]) -> list[str]:
    slots, gaps = slots_of(specimen), []
    if idle := specimen.idle_masks():
        gaps.append(f"{some([f'`{name}`' for name in idle], 6)}, which acted as no mask in any known encoding.")
    if not any(key.startswith("gradient/") for key in results):
        gaps.append("Gradients, since no backward pass runs.")
    if spare := [name for name, each in roles.weights_of(specimen.borrowed).items() if each not in roles.held(slots)]:
        gaps.append(f"{some(spare, 3)}, which the output does not depend on.")
    if specimen.roles is None and (frozen := frozen_in(slots, specimen)):
        gaps.append(f"The values of {some(frozen, 3)}, which are frozen and are replaced like any weight.")
    if difference(specimen.run(plain, slots, seed=1)["output"], results["output"]) > EXACT:
        gaps.append("Other random draws: the output is random in eval mode, so code that draws otherwise will differ.")
    return gaps

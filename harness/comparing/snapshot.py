"""A snapshot is what a module did with known weights. A baseline stores one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..calling.channel import ATTEND, BLOCKED
from ..calling.hints import stated
from ..core.compare import EXACT, difference
from ..judging.description import STATES_REACH
from ..reports.data import Data
from ..reports.wording import some
from ..tracing.ops import REFUSALS, describe
from . import calls, conventions, roles
from .examples import Example
from .folder import FORMAT
from .lengths import switches_of, unreached
from .result import NOT_CHECKED, Row, Unusable
from .side import Side
from .traits import traits_of
from .trials import EXAMPLE, LONGEST, PLAIN, Trial

MAY_MASK = re.compile("mask|pad|len", re.IGNORECASE).search


@dataclass(frozen=True)
class Facts:
    format: int
    name: str
    torch: str
    by_role: bool
    weights: dict[str, roles.Address | None]
    frozen: list[str]
    inputs: dict[str, str]
    arguments: list[str]
    booleans: list[str]  # the arguments that take a boolean mask
    calling: dict[str, str]
    stages: list[str]
    findings: dict[str, str]  # faults and variants: the summary by the cause's id
    rounded: list[bool]  # whether a rounded constant takes part: in the whole, and in the layers alone
    gaps: list[str]  # what could not be recorded
    drops: float | None = None
    # Format 1 holds these phrases, and nothing below them.
    options: list[str] = field(default_factory=list)
    is_read: bool = True  # whether its roles are beyond doubt
    names: dict[str, list[str]] = field(default_factory=dict)  # of the parameters that hold each weight
    traits: dict[str, list[Data]] = field(default_factory=dict)
    storing: dict[str, str] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    rounding: float = 0.0
    # Format 2 holds nothing below.
    by_example: bool = False  # whether the user's call is the only one
    switches: dict[str, int] = field(default_factory=dict)  # the lengths at which it says that it computes otherwise
    longest: int | None = None  # as the user chose it


@dataclass(frozen=True)
class Snapshot:
    facts: Facts
    weights: roles.Slots
    trials: list[tuple[Trial, calls.Results]]
    steps: calls.Results
    usage: dict[str, Tensor] = field(default_factory=dict)
    example: Example | None = None

    @property
    def plain(self) -> Trial:
        return self.trials[0][0]

    @property
    def longest(self) -> int:
        return max(trial.case.sizes.length for trial, _ in self.trials)

    @property
    def gaps(self) -> list[Row]:
        return [(NOT_CHECKED, gap) for gap in self.facts.gaps]


def frozen_in(slots: roles.Slots, side: Side) -> list[str]:
    frozen = set(side.borrowed.frozen)
    return [key for key, slot in slots.items() if frozen.intersection(slot.parameters)]


def take(side: Side, slots: roles.Slots, weights: roles.Slots, trials: Iterable[Trial], by_role: bool) -> Snapshot:
    """`weights` holds the values that the `slots` have now. Of trials with one name, the first that runs is kept."""
    done: dict[str, tuple[Trial, calls.Results]] = {}
    refused: dict[str, str] = {}
    for trial in (trial for trial in trials if trial.name not in done):
        try:
            results = calls.run(side, trial, slots)
        except REFUSALS as error:
            refused[trial.name] = f"The call with {trial.name}, which raises {describe(error)}"
            continue
        if results:
            done[trial.name] = trial, results | (calls.stages(side, trial) if trial.staged else {})
        else:
            refused[trial.name] = f"The call with {trial.name}, which draws random numbers of its own."
    if (first := EXAMPLE if side.is_by_example else PLAIN) in refused:
        raise Unusable(f"{side.name} cannot be compared. {refused[first]}")
    plain, results = done[first]
    if not results["output"].isfinite().all():
        raise Unusable(f"{side.name} gives no finite output on a plain call, so there is nothing to compare with.")
    longest = done.get(LONGEST, done[first])[0].case.sizes.length
    gaps = [*(gap for name, gap in refused.items() if name not in done), *_gaps(side, slots, plain, results, longest)]
    steps = calls.steps(side) if by_role else {}
    return Snapshot(_facts(side, slots, by_role, plain, gaps), weights, list(done.values()), steps)


def _facts(side: Side, slots: roles.Slots, by_role: bool, plain: Trial, gaps: list[str]) -> Facts:
    findings = [each for each in side.analysis.findings if each.severity != "note"]
    traits = {
        stage: [{key: value for key, value in vars(each).items() if key != "place"} for each in own]
        for stage, own in traits_of(side.reading).items()
    }
    return Facts(
        format=FORMAT,
        name=side.name,
        torch=str(torch.__version__),
        by_role=by_role,
        weights={key: roles.address(slot, side.names(slot)[0]) for key, slot in slots.items()},
        frozen=frozen_in(slots, side),
        inputs=conventions.inputs(side),
        arguments=list(side.convention.parameters),
        booleans=[name for name, each in side.convention.channels.items() if each.code in (BLOCKED, ATTEND)],
        calling=conventions.calling(side) | conventions.returned(side, plain),
        stages=list(side.stages),
        findings={each.id: each.summary for each in findings},
        rounded=side.rounded,
        gaps=gaps,
        is_read=side.is_read,
        names={key: side.names(slot) for key, slot in slots.items()},
        traits=traits,
        storing=conventions.storing(side),
        faults=[each.id for each in findings if each.severity == "fault"],
        rounding=side.rounding,
        by_example=side.is_by_example,
        switches=switches_of([side.borrowed.module]),
        longest=side.analysis.hints.longest,
    )


def _gaps(side: Side, slots: roles.Slots, plain: Trial, results: calls.Results, longest: int) -> Iterator[str]:
    if idle := [f"`{name}`" for name in side.idle if MAY_MASK(name)]:
        yield f"{some(idle, 6)}, which acted as no mask in any known encoding."
    if plain.gradients and not any(key.startswith("gradient/") for key in results):
        yield "Gradients, since no backward pass runs."
    held = roles.held(side.roles or {}) | roles.held(slots)
    if spare := [name for name, each in side.weights.items() if each not in held]:
        yield f"{some(spare, 3)}, which the output does not depend on."
    if plain.gradients and side.roles is None and (frozen := frozen_in(slots, side)):
        yield f"The values of {some(frozen, 3)}, which are frozen and are replaced like any weight."
    module = side.borrowed.module
    blocking = {} if side.analysis.hints.longest else unreached(side, switches_of([module]), longest)  # said apart
    far = {
        f"{name} = {n:,}" for name, n in stated(module) if STATES_REACH(name) and n > longest and name not in blocking
    }
    if far and not (side.is_by_example or side.convention.shapes):
        yield f"{some(sorted(far), 3)}, since the longest call has {longest} positions."
    if difference(calls.run(side, plain, slots, seed=1)["output"], results["output"]) > EXACT:
        yield "Other random draws: the output is random in eval mode, so code that draws otherwise will differ."

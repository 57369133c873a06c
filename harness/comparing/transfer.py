"""`transfer`: carry trained weights from one module to another that computes the same in other words."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.weights import members
from ..reports.wording import some
from . import matching, roles
from .comparison import CHANGED, Comparison, causes, new_faults
from .gate import warned
from .result import BY_NAME, Result, Row, Unusable
from .snapshot import Snapshot, slots_of, take
from .specimen import Specimen, opened

LEFT = "Not carried"


def transfer(
    old: nn.Module,
    new: nn.Module,
    *,
    old_hints: Mapping[str, Any] | None = None,
    new_hints: Mapping[str, Any] | None = None,
) -> Result:
    """Give `new` the weights of `old`, whatever their names and packing, once both give the same outputs with them.

    Otherwise raise ValueError with the cause, and leave `new` as it was. The hints are those of `check`.
    """
    trained, before = _tensors(old), _tensors(new)
    with opened(old, old_hints or {}) as specimen:
        _restore(specimen, trained)
        snapshot = take(specimen, torch.float64)
        held, rounding = roles.held(slots_of(specimen)), specimen.borrowed.rounding
        spare = {name: trained[p] for name, p in roles.weights_of(specimen.borrowed).items() if p not in held}
    with opened(new, new_hints or {}) as specimen:
        _restore(specimen, before)
        slots, rows = _confirmed(snapshot, specimen, max(rounding, specimen.borrowed.rounding))
        held = roles.held(slots)
        values = {parameter: parameter.data.to(before[parameter]) for parameter in held}
        if any(value.isinf().sum() > parameter.isinf().sum() for parameter, value in values.items()):
            raise Unusable(f"Some weights of {snapshot.facts.name} are too large for the dtype of {specimen.name}.")
        unfilled = {name: p for name, p in roles.weights_of(specimen.borrowed).items() if p not in held}
    # What no output depends on, such as a second head, has no role and can only go by name.
    named = [name for name in spare if name in unfilled and unfilled[name].shape == spare[name].shape]
    values |= {unfilled[name]: spare[name].clone() for name in named}
    rows += [(BY_NAME, f"{some(named, 3)}, which no output could confirm.")] * bool(named)
    for side, names in ("old", spare), ("new", unfilled):
        if left := [name for name in names if name not in named]:
            rows.append((LEFT, f"{some(left, 3)} of the {side} module, which its output does not depend on."))
    with torch.no_grad():
        for parameter, value in values.items():
            parameter.copy_(value)
    return warned(Result(f"{specimen.name} has the weights of {snapshot.facts.name}", rows), LEFT)


def _tensors(module: nn.Module) -> dict[Tensor, Tensor]:
    """Each parameter's own values, which borrowing puts aside."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"got {type(module).__name__}, expected a torch.nn.Module")
    parameters = [each for each in members(module).values() if isinstance(each, nn.Parameter)]
    if any(nn.parameter.is_lazy(each) or each.is_meta for each in parameters):
        raise Unusable(f"{type(module).__name__} has lazy or meta parameters, which hold no values yet.")
    return {parameter: parameter.data for parameter in parameters}


def _restore(specimen: Specimen, own: Mapping[Tensor, Tensor]) -> None:
    """Reading a module leaves random weights in the borrowed copies."""
    for parameter in specimen.borrowed.parameters:
        parameter.data.copy_(own[parameter])


def _confirmed(snapshot: Snapshot, specimen: Specimen, rounding: float) -> tuple[roles.Slots, list[Row]]:
    """Loads the borrowed copies. A mask that only the old module takes is no obstacle, unless a fault lost it."""
    facts = snapshot.facts
    matching.require_same_inputs(snapshot, specimen)
    try:
        slots, by_role = matching.match(snapshot, specimen)
    except matching.Misfit as misfit:
        raise Unusable(Result(str(misfit), list(causes(facts, specimen)))) from None
    matching.load(snapshot.weights, slots)
    # Neither gradients nor what stands in for an argument that is left out bear on where the weights belong.
    trials = [(replace(trial, gradients=False), kept) for trial, kept in snapshot.trials if not trial.only]
    comparison = Comparison(replace(snapshot, trials=trials), specimen, slots, rounding)
    changes = list(comparison.differences())
    if not comparison.compared or any(id.startswith("mask.") for id in new_faults(facts, specimen)):
        changes += [(CHANGED, f"It does not take the {what}.") for what in comparison.lost]
    if changes:
        title = f"With the same weights, {specimen.name} differs from {facts.name}. Nothing was transferred."
        raise Unusable(Result(title, [*changes, *causes(facts, specimen)]))
    rows = [comparison.agreement, *comparison.conventions(), *comparison.gaps()]
    return slots, rows + [matching.NAMES_USED] * (not by_role)

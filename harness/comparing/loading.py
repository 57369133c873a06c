"""Say what has happened to each weight of a port that is not the original's."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.formula import Attention
from ..core.weights import Slot
from ..reading.parts.attention.rotary import Rotary
from ..tracing.depth import Unlike
from .comparison import Comparison, outcome_of
from .deferred import values_of
from .matching import name_in, value_of
from .result import Difference
from .sketch import pattern

REORDERED = "rotary pairing", "head order", "row order", "column order", "packing"
SAMPLE = 64  # entries by which a weight is recognised before all of it is compared


@dataclass(frozen=True)
class Wrong:
    """One weight as the port holds it, and as it should."""

    key: str
    slot: Slot
    held: Tensor
    due: Tensor
    same: Callable[[Tensor, Tensor], bool]  # but for the rounding of the port's dtype


Said = tuple[str, str] | None  # a topic, and what happened


def wrong_weights(comparison: Comparison, kept: Comparison, noise: float) -> list[Difference]:
    """One for each thing that happened, with all the parameters that it happened to. `kept` can be called."""
    side, weights = comparison.side, comparison.snapshot.weights
    slots = side.real(comparison.fit.slots)
    wrong = [key for key in slots if not _same_in(slots[key])(_value(slots[key]), _value(weights[key]))]
    samples = {key: _value(weights[key]).flatten()[:SAMPLE].clone() for key in weights} if wrong else {}
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    for key in wrong:
        each = Wrong(key, slots[key], _value(slots[key]), _value(weights[key]), _same_in(slots[key]))
        said = _changed(each) or _another(each, comparison, samples) or _reordered(each, comparison) or _unrelated(each)
        found[said].append(key)
    if found and all(topic in REORDERED for topic, _ in found) and _works_anyway(kept, noise):
        return []
    return [_difference(comparison, *said, keys) for said, keys in found.items()]


def _difference(comparison: Comparison, topic: str, summary: str, keys: list[str]) -> Difference:
    names = dict.fromkeys(name for key in keys for name in comparison.side.names(comparison.fit.slots[key]))
    stages = [stage for stage in comparison.side.stages if any(key.startswith(f"{stage}.") for key in keys)]
    return Difference(topic, summary, stages, [*names])


def _works_anyway(kept: Comparison, noise: float) -> bool:
    """Heads or hidden units may go in any order, if all the weights that meet them do."""
    side, (trial, expected) = kept.side, kept.snapshot.trials[0]
    side.restore()
    outcome = outcome_of(side, trial, expected, kept.fit, noise)
    works = bool(outcome and not outcome.differs)
    if works and kept.side.left_out:  # the other layers may each have an order of their own
        raise Unlike
    return works


def _value(slot: Slot) -> Tensor:
    value = value_of(slot).squeeze()
    return value.to(torch.promote_types(value.dtype, torch.float32))


def _same_in(slot: Slot) -> Callable[[Tensor, Tensor], bool]:
    info = torch.finfo(slot.parameters[0].dtype)
    floor = info.eps * max(abs(slot.offset), info.smallest_normal)
    return lambda held, due: held.shape == due.shape and torch.allclose(held, due.to(held), info.eps, floor)


def _changed(each: Wrong) -> Said:
    held, due, same = each.held, each.due, each.same
    if held.ndim == 2 and (same(held, due.T) or same(_value(_transposed(each.slot)), due)):
        return "transposed", "Transposed."
    if held.ndim == 2 and (same(held.flatten(), due.T.flatten()) or same(held.T.flatten(), due.flatten())):
        return "transposed", "Reshaped where it had to be transposed."
    for by in 1, -1:
        if held.ndim == 1 and torch.allclose(held, due.to(held) + by, 0, 1e-2):
            return "offset", f"Too {'large' if by > 0 else 'small'} by 1: one side stores g, and the other uses 1 + g."
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        if same(held, due.to(dtype)):
            return "rounded", f"Rounded to {str(dtype).removeprefix('torch.')} on the way."
    factor = float((held * due).sum() / due.square().sum())
    is_multiple = torch.allclose(held, due.to(held) * factor, 1e-2, 1e-4 * float(held.abs().max()))
    is_scaled = is_multiple and abs(factor - 1) > 1e-2 and not _is_constant(held)
    return ("scaled", f"Multiplied by {factor:.4g}.") if is_scaled else None


def _transposed(slot: Slot) -> Slot:
    """The same entries of the transposed parameters, for those that are square."""
    return replace(
        slot, parameters=tuple(p.T if p.shape == p.shape[::-1] else p for p in map(values_of, slot.parameters))
    )


def _another(each: Wrong, comparison: Comparison, samples: Mapping[str, Tensor]) -> Said:
    """Whether it is another of the original's weights. A constant could be any."""
    snapshot, side, start = comparison.snapshot, comparison.side, each.held.flatten()[:SAMPLE]
    for other in (key for key, sample in samples.items() if each.same(start, sample) and not _is_constant(each.held)):
        if not each.same(each.held, _value(snapshot.weights[other])):
            continue
        (_, layer, step), (_, other_layer, other_step) = _split(each.key), _split(other)
        if step == other_step and layer is not None and other_layer is not None and layer != other_layer:
            return "another layer", f"From another layer: layer {layer} holds the weights of layer {other_layer}."
        theirs = side.real({other: comparison.fit.slots[other]})[other]
        names = sorted(_spelt(comparison, key) for key in (each.key, other))
        if each.same(_value(theirs), each.due):
            return "swapped", f"Swapped with each other: the original's {names[0]} and {names[1]}."
        own, held = _spelt(comparison, each.key), _spelt(comparison, other)
        return "another weight", f"It holds the original's {held} in place of {own}."
    return None


def _split(key: str) -> tuple[str, int | None, str]:
    """A stored role's stack, layer and the rest."""
    side, layer, rest = [*key.split(".", 2), "", ""][:3]
    return (side, int(layer), rest) if layer.isdigit() else ("", None, key)


def _spelt(comparison: Comparison, key: str) -> str:
    """By the original's name, for any layer. Where one parameter holds several roles, also by the role."""
    name, names, (_, layer, _) = name_in(comparison.snapshot, key), comparison.snapshot.facts.names, _split(key)
    fused = layer is not None and sum(name in each for each in names.values()) > 1
    return f"`{name.replace(f'.{layer}.', '.*.', 1)}`" + f" ({key.split('.')[-2]})" * fused


def _reordered(each: Wrong, comparison: Comparison) -> Said:
    if _is_constant(each.held) or each.held.ndim > 2:
        return None
    stage, _, role = comparison.like.get(each.key, each.key).rpartition(".")[0].rpartition(".")
    forms = dict(zip(comparison.side.stages, (part.form for part in comparison.side.reading.parts), strict=False))
    form = forms.get(stage)
    width = _head_width(comparison, stage, form) if isinstance(form, Attention) else 0
    rows, columns = _order(each.held, each.due), _order(each.held.T, each.due.T) if each.held.ndim == 2 else None
    order = columns if role == "out" and rows is None else rows
    if order is not None and isinstance(form, Attention) and width and len(order) % width == 0:
        heads = order.view(-1, width) // width
        turns = role.removesuffix("_norm") in ("q", "k") and any(isinstance(step, Rotary) for step in form.steps)
        if turns and _mostly(heads == torch.arange(len(heads))[:, None]):
            return "rotary pairing", "Its rows are not permuted as this module's rotary pairing needs."
        if _mostly(heads == heads.mode(1).values[:, None]):
            return "head order", f"The {'groups of ' * bool(form.key_heads)}heads are in another order."
    if rows is not None or columns is not None:
        what = "row" if rows is not None else "column"
        return f"{what} order", f"Its {what}s are in another order."
    return _repacked(each, comparison, each.key.rpartition(".")[0].rpartition(".")[0])


def _repacked(each: Wrong, comparison: Comparison, stage: str) -> Said:
    weights, kind = comparison.snapshot.weights, each.key.rpartition(".")[2]
    beside = [_value(slot) for key, slot in weights.items() if key.startswith(f"{stage}.") and key.endswith(kind)]
    rows = [value for value in beside if value.ndim and value.shape[1:] == each.held.shape[1:]]
    if stage and len(rows) > 1 and _order(each.held, torch.cat(rows)) is not None:
        return "packing", "The projections that it fuses are packed in another order."
    raw = [values_of(tensor).cpu().flatten() for tensor in (each.slot.parameters[0], weights[each.key].parameters[0])]
    if each.same(raw[0].float(), raw[1].float()):
        return "transposed", "Copied as the original stores it, though this module lays it out in another way."
    return None


def _head_width(comparison: Comparison, stage: str, form: Attention) -> int:
    queries = comparison.fit.slots.get(f"{stage}.q.weight")
    return queries.shape[0] // form.heads if queries else 0


def _order(held: Tensor, due: Tensor) -> Tensor | None:
    """For each row, the one of `due` that it is, if all are found."""
    held, due = (each.reshape(len(each), -1).double() for each in (held, due))
    probes = pattern(8 * held.shape[1]).view(-1, 8)
    ours, theirs = held @ probes, due @ probes
    order = torch.cat([torch.cdist(rows, theirs).argmin(1) for rows in ours.split(256)])
    found = float((held - due[order]).norm()) < 5e-3 * float(held.norm())
    if held.shape[1] == 1:  # among many single numbers, one is always near
        found = found and bool(torch.isin(held.bfloat16(), due.bfloat16()).all())
    return order if found and not torch.equal(order, torch.arange(len(order))) else None


def _mostly(true: Tensor) -> bool:
    """Equal entries of a bias cannot be told apart."""
    return float(true.double().mean()) > 0.8


def _unrelated(each: Wrong) -> tuple[str, str]:
    held, due = (value.flatten() - value.mean() for value in (each.held, each.due))
    if float(held @ due) > 0.9 * float(held.norm() * due.norm()) > 0:
        return "other values", "Close to the original's values but not the same, as from another checkpoint."
    return "never loaded", "Never loaded: its values have nothing to do with the original's."


def _is_constant(value: Tensor) -> bool:
    return bool(value.min() == value.max())

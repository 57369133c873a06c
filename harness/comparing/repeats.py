"""Carry what was found of the first layers over to those that they stand for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from ..core.weights import Slot
from ..tracing.depth import Unlike
from .comparison import Comparison
from .roles import Slots
from .side import Side


@dataclass(frozen=True)
class Repeat:
    """A weight of a layer that was left out, among the module's real parameters."""

    layer: int
    key: str
    slot: Slot
    names: list[str]


Repeats = Mapping[str, Mapping[int, Repeat]]  # by the key of a kept weight, and by layer


def repeats_in(side: Side, slots: Slots, by_role: bool) -> Repeats:
    return {key: dict(_repeats(side, key, slot, by_role)) for key, slot in slots.items()}


def _repeats(side: Side, key: str, slot: Slot, by_role: bool) -> Iterator[tuple[int, Repeat]]:
    for stack in side.borrowed.stacks:
        paths = [stack.repeats_of(name) for name in side.names(slot)]
        for layer in paths[0]:
            names = [own.get(layer, "") for own in paths]
            if not all(name in side.left_out for name in names):  # it is a buffer, or lies in several layers
                raise Unlike
            own = replace(slot, parameters=tuple(side.left_out[name] for name in names))
            yield layer, Repeat(layer, _later(key, layer - stack.like[layer]) if by_role else names[0], own, names)


def _later(role: str, by: int) -> str:
    side, layer, rest = [*role.split(".", 2), "", ""][:3]
    if not layer.isdigit():
        raise Unlike
    return f"{side}.{int(layer) + by}.{rest}"


def matched(theirs: Repeats, comparison: Comparison) -> list[tuple[str, Repeat, Repeat]]:
    """Each kept key with a weight of the original and its place in the port, layer after layer."""
    side, fit = comparison.side, comparison.fit
    ours = repeats_in(side, fit.slots, fit.by_role)
    if any(theirs.get(key, {}).keys() != own.keys() for key, own in ours.items()):
        raise Unlike
    found = [(key, theirs[key][layer], each) for key, own in ours.items() for layer, each in own.items()]
    if {name for *_, each in found for name in each.names} != side.left_out.keys():
        raise Unlike
    return sorted(found, key=lambda each: each[2].layer)


def at_full_depth(comparison: Comparison, pairs: list[tuple[str, Repeat, Repeat]]) -> Comparison:
    """For its weights only. It cannot be called."""
    snapshot, side, fit = comparison.snapshot, comparison.side, comparison.fit
    names = snapshot.facts.names | {theirs.key: theirs.names for _, theirs, _ in pairs}
    addresses = snapshot.facts.weights | {theirs.key: None for _, theirs, _ in pairs}
    weights = snapshot.weights | {theirs.key: theirs.slot for _, theirs, _ in pairs}
    own: dict[Tensor, Tensor] = {each: each for each in side.left_out.values()}
    return replace(
        comparison,
        snapshot=replace(snapshot, weights=weights, facts=replace(snapshot.facts, names=names, weights=addresses)),
        side=replace(side, weights={**side.weights, **side.left_out}, own={**side.own, **own}),
        fit=replace(fit, slots=fit.slots | {theirs.key: ours.slot for _, theirs, ours in pairs}),
        like={theirs.key: key for key, theirs, _ in pairs},
    )

"""Find where a snapshot's weights belong in another module, and put them there."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.weights import Slot
from ..reports.wording import some
from . import conventions, roles
from .deferred import values_of
from .examples import are_alike
from .result import BY_NAME, Difference, Unusable
from .side import Side
from .snapshot import Snapshot
from .trials import INPUTS

NAMES_USED = BY_NAME, "Weights were matched by name, since not every role was found."


@dataclass(frozen=True)
class Fit:
    slots: roles.Slots  # the module's, under the snapshot's keys
    by_role: bool
    misfits: list[Difference] = field(default_factory=list)


def require_same_inputs(snapshot: Snapshot, side: Side) -> None:
    if side.is_by_example and not are_alike(snapshot.example, side.analysis.hints.example):
        raise Unusable(f"{side.name} does not fit: the tensors of its example have other shapes or dtypes.")
    now = conventions.inputs(side)
    for stream, then in snapshot.facts.inputs.items():
        if now.get(stream, then) != then:
            raise Unusable(f"{side.name} does not fit: its {INPUTS[stream]} has {now[stream]}, expected {then}.")


def by_role(snapshot: Snapshot, side: Side, slots: roles.Slots) -> list[Fit]:
    """The likeliest first. `slots` are the module's roles, or as many of them as the snapshot is to fill."""
    misfits = list(_misfits(snapshot, side, slots))
    return [Fit(each, True, misfits) for each in (slots, *roles.with_tokens_elsewhere(slots, side.reading))]


def by_name(snapshot: Snapshot, side: Side) -> Fit:
    slots = roles.at_addresses(snapshot.facts.weights, side.weights)
    unfilled = roles.used_weights(side.reading, side.weights) - roles.held(slots)
    extra = {name: slot for name, slot in roles.by_name(side.weights).items() if slot.parameters[0] in unfilled}
    misfits = list(_misfits(snapshot, side, slots | {f"`{name}`": slot for name, slot in extra.items()}))
    # A range of rows has its shape in a longer parameter too, whose other rows would keep their own values.
    if not misfits and sum(slot.shape.numel() for slot in slots.values()) < sum(p.numel() for p in roles.held(slots)):
        misfits.append(Difference("shape", "Its parameters have other sizes."))
    return Fit(slots, False, misfits)


def shape_of(slot: Slot) -> list[int]:
    return [size for size in slot.shape if size != 1]


def name_in(snapshot: Snapshot, key: str) -> str:
    address = snapshot.facts.weights[key]
    return snapshot.facts.names.get(key, [address[0] if address else key])[0]


def _misfits(snapshot: Snapshot, side: Side, slots: roles.Slots) -> Iterator[Difference]:
    weights = snapshot.weights
    if missing := [*dict.fromkeys(name_in(snapshot, key) for key in weights if key not in slots)]:
        yield Difference("missing weights", f"It lacks a counterpart of {some(missing, 3)}, or never uses it.")
    if extra := [*dict.fromkeys(side.names(slot)[0] for key, slot in slots.items() if key not in weights)]:
        yield Difference("extra weights", f"It also has {some(extra, 3)}.")
    shapes = {key: (shape_of(slots[key]), shape_of(weights[key])) for key in weights if key in slots}
    for own, expected in {str(pair): pair for pair in shapes.values() if pair[0] != pair[1]}.values():
        names = [*dict.fromkeys(side.names(slots[key])[0] for key in shapes if shapes[key] == (own, expected))]
        yield Difference("shape", f"A weight has shape {own}, expected {expected}.", names=names)


def value_of(slot: Slot) -> Tensor:
    """On the CPU. Move first, cast second: from MPS, both at once can silently copy nothing."""
    stored = slot.read(values_of).cpu()
    return stored.double() + slot.offset if slot.offset else stored


def load(weights: roles.Slots, slots: roles.Slots) -> None:
    for key, slot in slots.items():
        value = value_of(weights[key]).reshape(slot.shape)
        slot.write(value.double() if slot.offset else value)


def lost(weights: roles.Slots, slots: roles.Slots) -> list[str]:
    """After loading: of two weights that went into one place, only the later has stayed."""
    now = ((key, value_of(slot).flatten()) for key, slot in slots.items())
    return [key for key, own in now if not torch.allclose(own, value_of(weights[key]).flatten().to(own), 1e-12, 1e-15)]

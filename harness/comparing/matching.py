"""Find where a snapshot's weights belong in another module."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from ..reports.wording import some
from . import roles
from .result import BY_NAME, Unusable
from .snapshot import Snapshot
from .specimen import Specimen
from .trials import INPUTS

NAMES_USED = BY_NAME, "Weights were matched by name, since not every role was found."


class Misfit(Unusable):
    """The weights have no place in the module."""


def require_same_inputs(snapshot: Snapshot, specimen: Specimen) -> None:
    now = specimen.inputs()
    for stream, then in snapshot.facts.inputs.items():
        if now.get(stream, then) != then:
            raise Unusable(f"{specimen.name} does not fit: its {INPUTS[stream]} has {now[stream]}, expected {then}.")


def match(snapshot: Snapshot, specimen: Specimen) -> tuple[roles.Slots, bool]:
    """A slot for each weight, and whether they were found by role."""
    facts, used = snapshot.facts, roles.used_weights(specimen.borrowed, specimen.reading)
    by_role = specimen.roles if facts.by_role else None
    if by_role is not None and not (unfit := list(_misfits(snapshot.weights, by_role))):
        return {key: by_role[key] for key in snapshot.weights}, True
    named = roles.at_addresses(facts.weights, specimen.borrowed)
    extra = {
        name: slot
        for name, slot in roles.by_name(specimen.borrowed).items()
        if slot.parameters[0] in used - roles.held(named)
    }
    misnamed = list(_misfits(snapshot.weights, named | {f"`{name}`": slot for name, slot in extra.items()}))
    # A range of rows has its shape in a longer parameter too, whose other rows would keep their own values.
    filled = sum(slot.shape.numel() for slot in named.values()) >= sum(p.numel() for p in roles.held(named))
    if not misnamed and filled:
        return named, False
    if by_role is not None:
        raise Misfit(f"{specimen.name} does not fit: {'; '.join(unfit)}.")
    unread = specimen.name if facts.by_role else f"the earlier {facts.name}"
    reason = "; ".join(misnamed) or "its parameters have other sizes"
    raise Misfit(f"{specimen.name} does not fit: {reason}. Weights were matched by name, as {unread} shows no roles.")


def _misfits(weights: Mapping[str, Tensor], slots: roles.Slots) -> Iterator[str]:
    if missing := [key for key in weights if key not in slots]:
        yield f"it lacks {some(missing, 3)}"
    if extra := [key for key in slots if key not in weights]:
        yield f"it also has {some(extra, 3)}"
    for key in filter(slots.__contains__, weights):
        if (shape := [size for size in slots[key].shape if size != 1]) != list(weights[key].shape):
            yield f"{key} has shape {shape}, expected {list(weights[key].shape)}"
            return


def load(weights: Mapping[str, Tensor], slots: roles.Slots) -> None:
    for key, slot in slots.items():
        slot.write(weights[key].reshape(slot.shape))

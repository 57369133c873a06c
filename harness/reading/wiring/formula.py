"""Put the parts' formulas together into what the module is meant to compute."""

from collections.abc import Collection

from ...core.design import Design, Stage, wire
from ...core.formula import Form
from ...core.weights import Slot
from ..parts.part import Sort
from .graph import Mix
from .wiring import Wiring

ORDER = "early_ff", "self", "cross", "convolution", "ff"


def slots_of(wiring: Wiring) -> dict[str, Slot]:
    return {f"{wiring.roles[part]}.{name}": slot for part in wiring.parts for name, slot in part.slots.items()}


def design_of(wiring: Wiring, allowed: Collection[str] = ()) -> Design | None:
    """Its own parts and options, without its faults, but for those that are `allowed`."""
    parts = [part for part in wiring.parts if part.sort is not Sort.ACTIVATION]
    found = {wiring.roles[part]: part.form_with(allowed) for part in parts}
    forms: dict[str, Form] = {role: form for role, form in found.items() if form}
    faults = {each.cause.id for _, each in wiring.seen if each.cause.severity == "fault"}
    if wiring.unreadable is not None or len(forms) < len(parts):
        return None
    if not faults - {*allowed}:
        return _as_traced(wiring, forms) if len(parts) == len(wiring.parts) else None
    if wiring.kind == "attention":
        streams = [*wiring.graph.cuts.flow.trace.inputs]
        inputs = tuple({stream: 1.0} for stream in (streams + streams[-1:] * 2)[:3])
        return (
            Design((Stage("attention", forms["attention"], inputs),), {"attention": 1.0}) if len(parts) == 1 else None
        )
    layers = dict.fromkeys((role.side, role.layer) for role in found)
    sublayers = [
        role
        for layer in layers
        for part in ORDER
        for role in found
        if (role.side, role.layer, role.part) == (*layer, part)
    ]
    first = {f"{role.side}.{role.layer}": wiring.walks[role.side].norm_first for role in sublayers}
    return wire({role: forms[role] for role in [*sublayers, *forms]}, first.__getitem__)


def _as_traced(wiring: Wiring, forms: dict[str, Form]) -> Design:
    def named(mix: Mix | None) -> dict[str, float]:
        return {term if isinstance(term, str) else wiring.roles[term]: by for term, by in (mix or {}).items()}

    roles, graph = wiring.roles, wiring.graph
    stages = (Stage(roles[part], forms[roles[part]], tuple(map(named, graph.inputs[part]))) for part in wiring.parts)
    return Design(tuple(stages), named(graph.output))

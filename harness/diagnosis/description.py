"""How a module was read, in short phrases."""

from collections.abc import Iterator

from ..calling.convention import Filler
from ..core.formula import FeedForward, Norm
from .examination import Examination
from .feedforward import activation_name
from .reading import Reading

ROLES = {"x": "query", "memory": "key", "value": "value"}, {"x": "target", "memory": "source", "value": "source"}


def phrases(examination: Examination) -> list[str]:
    reading = examination.reading
    if reading.kind is None and not reading.stages:
        return []
    parts = (_call(reading), _stages(reading), _masks(examination), _positions(reading), _weights(reading))
    return list(dict.fromkeys(phrase for part in parts for phrase in part))


def _call(reading: Reading) -> Iterator[str]:
    convention = reading.convention
    yield convention.layout
    if len(convention.widths) > 1 and list(convention.streams) != list(ROLES[0].values()):
        roles = ROLES[reading.kind != "attention"]
        yield ", ".join(f"{roles[stream]} = {name}" for name, stream in convention.streams.items())
    if reading.kind == "model":
        yield "token ids in"
    yield f"width {next(iter(reading.encodings.values())).width if reading.encodings else reading.widths['x']}"
    if any(isinstance(each, Filler) and each.size_bound for each in convention.arguments.values()):
        yield "at the example's sizes only"


def _stages(reading: Reading) -> Iterator[str]:
    for side, walk in reading.wiring.walks.items() if reading.wiring else ():
        if layers := sum(stage.part == "ff" for stage in walk.sublayers):
            yield f"{layers} {side} layer{'s' * (layers > 1)}"
        if walk.norms:
            yield "pre-norm" if walk.norm_first else "post-norm"
    for stage in reading.stages:
        if stage.fit and stage.holds:
            form = stage.fit.base
            if isinstance(form, Norm):
                yield f"eps {form.eps:g}"
            elif isinstance(form, FeedForward):
                yield from [] if stage.fit.deviations else [activation_name(form.activation)]
            else:
                yield f"{form.heads} head{'s' * (form.heads > 1)}"
                yield from ["causal"] * bool(form.built_in)
    if reading.ends:
        yield "the head is checked by its behaviour only"


def _masks(examination: Examination) -> Iterator[str]:
    masks, convention = examination.masks, examination.reading.convention
    if masks is None:
        yield from ["masks not probed"] * bool(examination.reading.stages)
        return
    yield from _grouped({name: str(each) for name, each in convention.channels.items() if name not in masks.idle}, ": ")
    if masks.idle:
        yield f"not exercised: {', '.join(masks.idle)}"
    if convention.pad_ids:
        yield f"pad id {' and '.join(map(str, dict.fromkeys(convention.pad_ids.values())))}, masked by the model"
    elif (model := examination.model) and model.padded:
        yield "pad id 0 assumed" if model.pad_id is None else f"pad id {model.pad_id}, as stated"


def _positions(reading: Reading) -> Iterator[str]:
    for encoding in reading.encodings.values():
        positions = encoding.positions
        if positions.fit:
            yield "sinusoidal positions" + f" from {positions.fit.base.first}" * bool(positions.fit.base.first)
        yield from ["learned positions"] * positions.learned
        if positions.returns_table:
            yield "returns the table"
        elif abs(positions.scale - 1) > 1e-3:
            yield f"words scaled by {positions.scale:.4g}"


def _weights(reading: Reading) -> Iterator[str]:
    """Of the first attention, by the names of its parameters."""
    stage = next((stage for stage in reading.stages if stage.packing), None)
    roles = {}
    for role in ("q", "k", "v", "out"):
        if stage and (slot := stage.slots.get(f"{role}.weight")):
            path = reading.borrowed.paths.get(id(slot.parameters[0]), "a new weight on every call")
            name = path.removeprefix(f"{stage.path}.").removesuffix(".weight")
            roles[role] = name + " etc." * (len(slot.parameters) > 1)
    yield from [", ".join(_grouped(roles, " = "))] * bool(roles)


def _grouped(meanings: dict[str, str], link: str) -> Iterator[str]:
    for meaning in dict.fromkeys(meanings.values()):
        yield ", ".join(name for name, each in meanings.items() if each == meaning) + link + meaning

"""Make a trial's call on one side, and keep what can be compared."""

import contextlib
import functools
import random
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..calling.tokens import lookup
from ..core.case import Case, blocked
from ..core.formula import Attention
from ..reading.parts.attention.read import MISREAD
from ..reading.parts.axes import canonical
from ..reading.parts.cuts import cut
from ..reading.parts.part import Part
from ..reading.subject import widened_gradients
from ..reading.wiring.ends import front_of
from ..tracing.borrow import training
from ..tracing.ops import Widen
from ..tracing.steady import Steady
from ..tracing.trace import Trace, traced
from . import roles
from .side import Side
from .sketch import pattern, sketch
from .trials import INPUTS, Trial, spread

Results = dict[str, Tensor]
STEP_LENGTH = 13


def call(side: Side, trial: Trial, case: Case) -> Tensor:
    """A trial's ids hold the recorded pad id already, and must reach the model as they are."""
    if trial.given:
        assert side.given
        return side.given(case)
    if trial.layers:
        return side.reading.body(side.convention)(case)
    channels = side.convention.channels if trial.only else {}
    left_out = {name: replace(each, padding=False) for name, each in channels.items() if each.site != trial.only}
    convention = replace(side.convention.given(left_out), pad_ids={})
    case = spread(case, convention.widths)
    if trial.headless and side.reading.ends:
        return replace(side.reading.ends, entries={}).run(convention, case)
    return convention(case)[..., : trial.logits or None]


def run(side: Side, trial: Trial, slots: roles.Slots, seed: int = 0) -> Results:
    """The output and any gradients. Nothing for a call in training that draws random numbers of its own."""
    case = trial.case.map_inputs(lambda x: x.clone().requires_grad_(x.is_floating_point()))
    side.borrowed.reset()
    _seed(seed)
    unused = torch.get_rng_state()
    with (
        training(side.borrowed) if trial.training else contextlib.nullcontext(),
        torch.set_grad_enabled(trial.gradients or trial.training),
        Steady() if trial.training else Widen(),
    ):
        output = call(side, trial, case)
    if trial.training and not torch.equal(torch.get_rng_state(), unused):
        return {}
    output = _unpadded(output, case, ["x"]) if output.ndim > 2 else output
    results = {"output": sketch(output) if trial.sketched else output.detach()}
    return results | (_gradients(side, output, case, slots) if trial.gradients and output.requires_grad else {})


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def _gradients(side: Side, output: Tensor, case: Case, slots: roles.Slots) -> Results:
    """A sketch for each input and weight. Nothing where the backward pass fails."""
    inputs = {stream: x for stream, x in case.inputs.items() if x.requires_grad}
    wanted = [*inputs.values(), *(each for each in roles.held(slots) if each.requires_grad)]
    upstream = pattern(output.numel()).view(output.shape)
    try:
        values = (_as_format_1 if side.borrowed.format_1 else _widened)(output, wanted, upstream)
    except RuntimeError:
        return {}
    found = dict(zip(wanted, values, strict=True))
    results = {f"gradient/the {INPUTS[stream]}": sketch(found[x]) for stream, x in inputs.items()}
    trained = {key: slot for key, slot in slots.items() if slot.writable}
    return results | {f"gradient/{key}": sketch(slot.read(found.__getitem__)) for key, slot in trained.items()}


def _widened(output: Tensor, wanted: list[Tensor], upstream: Tensor) -> list[Tensor]:
    found = widened_gradients(output, wanted, upstream)
    return [torch.zeros_like(x) if each is None else each for x, each in zip(wanted, found, strict=True)]


def _as_format_1(output: Tensor, wanted: list[Tensor], upstream: Tensor) -> list[Tensor]:
    """There a hand-written backward keeps its own casts, and what it leaves in `.grad` is not counted."""
    return [*torch.autograd.grad(output, wanted, upstream, materialize_grads=True)]


def stages(side: Side, trial: Trial) -> Results:
    """Sketches of each stage's result. Of a whole model: of what each input has become when the layers get it."""
    _seed(0)
    trace = traced(side.borrowed, functools.partial(call, side, trial), trial.case)
    found = _fronts(side, trace) if side.reading.ends and not trial.layers else _stages(side, trace)
    kept = {name: _unpadded(x, trial.case, [*trial.case.padding]) for name, x in found.items() if x is not None}
    return {f"stage/{name}": sketch(value) for name, value in kept.items()}


def _stages(side: Side, trace: Trace) -> dict[str, Tensor | None]:
    cuts = cut(trace).stages
    if [type(each) for each in cuts] != [type(part.cut) for part in side.reading.parts]:
        return {}
    return {name: each.output for name, each in zip(side.stages, cuts, strict=False)}


def _fronts(side: Side, trace: Trace) -> dict[str, Tensor | None]:
    found = {}
    for stream, node in reversed(trace.inputs.items()):
        start = lookup(trace, stream) if stream in side.convention.tokens else node
        if start and (front := front_of(trace, start, stream in side.convention.shapes)):
            whose = "the source's" if stream == "memory" else "the"
            found[f"{whose} embeddings and positions"] = canonical(front.entry, trace.case.sizes)
    return found


def steps(side: Side) -> Results:
    """Each stage's formula on one fixed input, so that a difference is not smeared over the later stages."""
    results = zip(side.stages, map(_step, side.reading.parts), strict=False)
    return {name: sketch(result) for name, result in results if result is not None}


def _step(part: Part) -> Tensor | None:
    form = part.form_with(each.cause.id for each in part.found.faults)
    widths = [x.shape[-1] for _, x in part.sources if x is not None]
    if form is None or len(widths) < len(part.sources):
        return None
    inputs = [pattern(STEP_LENGTH * width).view(1, STEP_LENGTH, width) for width in widths]
    weights = {role: slot.read() for role, slot in part.slots.items()}
    try:
        if isinstance(form, Attention):
            return form(weights, inputs, torch.zeros(1, 1, STEP_LENGTH, STEP_LENGTH))
        return form(weights, inputs[0])
    except MISREAD:  # a faulty formula may hold at the traced sizes only
        return None


def _unpadded(value: Tensor, case: Case, streams: list[str]) -> Tensor:
    """A module may hold anything at a padded position."""
    for mask in (case.padding[stream] for stream in streams if stream in case.padding):
        if value.ndim == 3 and value.shape[:2] == mask.shape:
            value = value.masked_fill(blocked(mask)[..., None], 0)
    return value

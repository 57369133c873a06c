"""A borrowed module, read far enough to load weights into it and to run trials on it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis import analyse
from ..calling.blind import Blind, free_arguments
from ..calling.calls import Uncallable, materialised
from ..calling.convention import Convention
from ..calling.hints import Hints, stated_pad_ids
from ..calling.tokens import lookup
from ..core.case import SIDES, SITES, Case, blocked
from ..core.causes import Finding
from ..core.weights import members
from ..judging.description import model_card
from ..judging.subjects import subjects_of
from ..parts.axes import canonical
from ..parts.cuts import cut
from ..probes.behaviour import detached
from ..runner import PARAMETER_LIMIT, as_module
from ..tracing.borrow import Borrowed, borrow
from ..tracing.graph import ancestors
from ..tracing.ops import REFUSALS, Widen, describe, leaves
from ..tracing.trace import Trace, traced
from ..wiring.ends import front_of
from . import roles
from .dropout import expected_drops
from .result import Unusable
from .sketch import pattern, sketch
from .trials import INPUTS, MASKS, Plan, Trial, spread

Target = nn.Module | Callable[..., Any]
HINT = "Pass one valid call as `example=(args, kwargs)`, or wrap it with `call=lambda module, x: ...`."


@contextlib.contextmanager
def opened(target: Target, hints: Mapping[str, Any]) -> Iterator["Specimen"]:
    """Afterwards the module is as it was."""
    name, module, given = getattr(target, "__name__", type(target).__name__), as_module(target), Hints(**hints)
    parameters = [p for p in members(module).values() if isinstance(p, nn.Parameter) and not nn.parameter.is_lazy(p)]
    if (size := sum(p.numel() for p in parameters)) > PARAMETER_LIMIT:
        raise Unusable(f"{name} has {size:,} parameters, and the limit is {PARAMETER_LIMIT:,}.")
    with contextlib.ExitStack() as stack:
        try:
            specimen = Specimen(name, stack.enter_context(borrow(materialised(module, given), own_eps=False)), given)
        except Uncallable as failure:
            cause = describe(failure.error)
            raise Unusable(f"No way to call {name} was found. The likeliest call failed with {cause}. {HINT}") from None
        except REFUSALS as error:
            raise Unusable(f"{name} could not be read: {describe(error)}") from error
        yield specimen


class Specimen:
    def __init__(self, name: str, borrowed: Borrowed, hints: Hints) -> None:
        self.name, self.borrowed, self.hints = name, borrowed, hints
        self.examination = examination = analyse(borrowed, hints)
        subjects = subjects_of(examination)
        self.reading = reading = examination.reading
        self.convention: Convention = reading.convention
        self.roles = roles.by_role(borrowed, reading)
        self.paths = {str(role): part.path for part, role in reading.wiring.roles.items()} if reading.wiring else {}
        self.findings: list[Finding] = [*examination.findings, *detached(reading.whole, borrowed.frozen)]
        if examination.masks and examination.masks.heard and (subject := subjects.model or subjects.layers):
            padded, paired, causal = set(subject.padded), set(subject.paired), subject.causal
        else:
            self.convention = Blind(borrowed, hints.heads).read(self.convention)
            channels = self.convention.channels.values()
            padded = {SITES[each.site][1] for each in channels if each.padding} | {*self.convention.pad_ids}
            paired, causal = {each.site for each in channels if each.pairs}, True  # for all that is known
        taken = {f"padding.{stream}" for stream in padded} | {f"pairs.{site}" for site in paired}
        self.masks = [mask for mask in MASKS if mask in taken]
        self.by_lengths = any(each.axes == "b" and each.padding for each in self.convention.channels.values())
        self.sides = ["right"] if self.by_lengths else [side for side in SIDES if not (causal and side == "left")]
        self.has_ends = bool(reading.ends and subjects.layers and self.convention.layout == reading.convention.layout)

    def trials(self) -> Iterator[Trial]:
        stated = stated_pad_ids(self.borrowed.module, self.hints)
        plan, widths = Plan(self.convention, self.masks, self.sides, [*stated, 0][0]), self.convention.widths
        yield from plan.trials()
        yield from plan.long_rows()
        if self.reading.kind == "attention" and len(widths) > 1 == len({*widths.values()}):
            yield from (replace(each, name=f"self-attention with {each.name}") for each in plan.on_itself().trials())
        if self.has_ends:  # no float32 table stands before the layers here, so they are compared exactly
            layers = replace(plan, convention=replace(self.convention, widths=self.reading.widths, tokens=()))
            for trial in layers.trials():
                if trial.staged or trial.slack > 1:
                    yield replace(trial, name=f"the layers alone with {trial.name}", layers=True)

    def call(self, trial: Trial, case: Case) -> Tensor:
        """A trial's ids hold the recorded pad id already, and must reach the model as they are."""
        if trial.layers:
            return self.reading.body(self.convention)(case)
        channels = self.convention.channels if trial.only else {}
        left_out = {name: replace(each, padding=False) for name, each in channels.items() if each.site != trial.only}
        return replace(self.convention.given(left_out), pad_ids={})(spread(case, self.convention.widths))

    def run(self, trial: Trial, slots: roles.Slots, seed: int = 0) -> dict[str, Tensor]:
        """The output and, where the backward pass works, a sketch of the gradient of each input and weight."""
        case = trial.case.map_inputs(lambda x: x.clone().requires_grad_(x.is_floating_point()))
        self.borrowed.reset()
        torch.default_generator.manual_seed(seed)
        with Widen():
            output = self.call(trial, case)
        output = _unpadded(output, case, ["x"]) if output.ndim > 2 else output
        results = {"output": output.detach()}
        if trial.gradients and output.requires_grad:
            inputs = {stream: x for stream, x in case.inputs.items() if x.requires_grad}
            wanted = [*inputs.values(), *roles.held(slots)]
            with contextlib.suppress(RuntimeError):
                upstream = pattern(output.numel()).view(output.shape)
                found = dict(
                    zip(wanted, torch.autograd.grad(output, wanted, upstream, materialize_grads=True), strict=True)
                )
                results |= {f"gradient/the {INPUTS[stream]}": sketch(found[x]) for stream, x in inputs.items()}
                results |= {f"gradient/{key}": sketch(slot.read(found.__getitem__)) for key, slot in slots.items()}
        return results

    def trace(self, trial: Trial) -> Trace:
        torch.default_generator.manual_seed(0)
        return traced(self.borrowed, functools.partial(self.call, trial), trial.case)

    def stages(self, trial: Trial, trace: Trace) -> dict[str, Tensor]:
        """Sketches of each stage's result. Of a whole model: of what each input has become when the layers get it."""
        found: dict[str, Tensor | None] = {}
        if trial.layers or not self.reading.ends:
            cuts = cut(trace).stages
            if [type(each) for each in cuts] == [type(stage.cut) for stage in self.reading.parts]:
                found = {
                    self.reading.wiring.roles[part]: each.output
                    for part, each in zip(self.reading.parts, cuts, strict=True)
                }
        else:
            for stream, node in reversed(trace.inputs.items()):
                start = lookup(trace, stream) if stream in self.convention.tokens else node
                if start and (front := front_of(trace, start)):
                    whose = "the source's" if stream == "memory" else "the"
                    found[f"{whose} embeddings and positions"] = canonical(front.entry, trace.case.sizes)
        kept = {
            name: _unpadded(x.detach(), trial.case, [*trial.case.padding]) for name, x in found.items() if x is not None
        }
        return {f"stage/{name}": sketch(value) for name, value in kept.items()}

    def is_rounded(self, trace: Trace) -> bool:
        """Whether the output depends on a constant, such as a float32 table, that other code may round otherwise."""
        weights = set(roles.weights_of(self.borrowed).values())
        stored = [n.value for n in ancestors([trace.output]) if not (n.op or n.streams or n.parameter in weights)]
        return any(x.is_floating_point() and not torch.equal(x.bfloat16().to(x), x) for x in stored)

    def drops(self, trial: Trial) -> float | None:
        return expected_drops(self.borrowed, lambda: self.call(trial, trial.case))

    def inputs(self) -> dict[str, str]:
        tokens = self.convention.tokens
        return {s: "token ids" if s in tokens else f"width {n}" for s, n in self.convention.widths.items()}

    def options(self) -> list[str]:
        """How it was read, less what only tells names and conventions."""
        return [phrase for each in model_card(self.reading).values() for phrase in each.split("; ")]

    def idle_masks(self) -> list[str]:
        idle = self.examination.masks.idle if self.examination.masks else free_arguments(self.convention)
        return [name for name in idle if re.search("mask|pad|len", name, re.IGNORECASE)]

    def calling(self, trial: Trial) -> dict[str, str]:
        """Everything that a caller must get right, in words."""
        convention, results = self.convention, []
        numbers = {name: f"`{name}`, argument {number}" for number, name in enumerate(convention.parameters, 1)}
        uses = [(INPUTS[stream], numbers[name]) for name, stream in convention.streams.items()]
        for name, each in convention.channels.items():
            carried = [f"padding.{SITES[each.site][1]}"] * each.padding + [f"pairs.{each.site}"] * each.pairs
            uses += [(MASKS[mask], f"{numbers[name]} ({each})") for mask in carried]
        uses += [(f"{INPUTS[stream]}'s pad id", str(pad_id)) for stream, pad_id in convention.pad_ids.items()]
        words = {"layout": convention.layout}
        words |= {label: " and ".join(use for other, use in uses if other == label) for label, _ in uses}

        def noted(*args: Any, **kwargs: Any) -> Any:
            results.append(convention.function(*args, **kwargs))
            return results[-1]

        self.borrowed.reset()
        with Widen(), torch.no_grad():
            replace(convention, function=noted)(spread(trial.case, convention.widths))
        shapes = [str(list(tensor.shape)) for tensor in leaves(results[0])]
        return words | {"result": " ".join([type(results[0]).__name__, *shapes[:1]])}


def _unpadded(value: Tensor, case: Case, streams: list[str]) -> Tensor:
    """A module may hold anything at a padded position."""
    for mask in (case.padding[stream] for stream in streams if stream in case.padding):
        if value.ndim == 3 and value.shape[:2] == mask.shape:
            value = value.masked_fill(blocked(mask)[..., None], 0)
    return value

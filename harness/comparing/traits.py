"""What a module computes, topic by topic, as plain data that two spellings of one function have in common."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from ..core.causes import Cause, Place
from ..core.formula import Attention, Norm, Step
from ..reading.parts.attention.bias import ALIBI, BY_DISTANCE, DistanceBias, Slopes
from ..reading.parts.attention.cut import AttentionCut
from ..reading.parts.attention.mask import WINDOW
from ..reading.parts.attention.packing import LATENT, ThroughLatent
from ..reading.parts.attention.qk_norm import CLIPPED, QK_NORM, WORDS, Clip, HeadNorm
from ..reading.parts.attention.rotary import ROTARY, Rotary
from ..reading.parts.attention.rotary_causes import _frequencies
from ..reading.parts.attention.scores import CAPPED, OTHER_SCALE, SCALE, Cap
from ..reading.parts.feedforward.activation import name_of
from ..reading.parts.feedforward.experts import Experts
from ..reading.parts.norm.read import name_of_norm
from ..reading.parts.part import Part, Sort, line_of
from ..reading.wiring.causes import MULTIPLIED, PARALLEL, READS_EARLY
from ..reading.wiring.encodings import Encoding
from ..reading.wiring.reading import Reading
from ..reports.wording import count
from ..tracing.graph import ancestors, replay
from ..tracing.ops import ACTIVATIONS

COVERED = {SCALE.id}  # faults that a trait says as well, and with both sides' numbers
SIDE_BY_SIDE = {PARALLEL.id, READS_EARLY.id}  # one function, whether it is written as a design or as a slip


@dataclass(frozen=True)
class Trait:
    topic: str
    value: Any  # numbers and names, in lists and dicts; None if it could not be read
    words: str
    place: Place = Place()
    always: bool = False  # every such stage has it, so where it is missing it was not read


Traits = dict[str, list[Trait]]  # by stage


def traits_of(reading: Reading) -> Traits:
    unscaled = Trait("word scale", 1.0, "unscaled words", Place(), True)
    found = {
        f"positions.{stream}": [unscaled] for stream, front in reading.fronts.items() if front.start is front.entry
    }
    found |= {f"positions.{stream}": [*_positions(reading, stream, each)] for stream, each in reading.encodings.items()}
    if wiring := reading.wiring:
        found |= {"wiring": [*_wiring(reading)]} if wiring.unreadable is None else {}
        found |= {str(wiring.roles[part]): [*_part(part)] for part in wiring.parts if part.form}
    return found | ({"head": [*_head(reading)]} if reading.ends else {})


def plain(value: Any) -> Any:
    if isinstance(value, Norm):
        return [value.about_mean, value.eps, value.times]
    if is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in fields(value) if each.compare}
    if isinstance(value, tuple):
        return [plain(each) for each in value]
    if callable(value):
        return name_of(value)
    return str(value) if value in (torch.inf, -torch.inf) else value


def _part(part: Part) -> Iterator[Trait]:
    facts, start = part.found.facts, _place(part)
    form: Any = part.form_with(each.cause.id for each in part.found.faults) or part.form
    if isinstance(form, Attention):
        yield from _attention(part, form)
    elif isinstance(form, Norm):
        yield Trait("norm", [form.about_mean, form.times], name_of_norm(form), start, True)
        yield Trait("eps", form.eps, f"eps {form.eps:g}", start, True)
    else:
        place = next((node.place for node in part.cut.nodes if node.op in ACTIVATIONS), start)
        inner = form.expert if isinstance(form, Experts) else form
        words = facts.get("activation", "another activation")
        yield Trait("activation", None if part.found.faults else plain(inner), words, place, True)
        if isinstance(form, Experts):
            yield Trait(
                "experts", None if part.found.faults else plain(form) | {"expert": None}, facts["experts"], start
            )


def _attention(part: Part, form: Attention) -> Iterator[Trait]:
    assert isinstance(part.cut, AttentionCut)
    facts, reach, scoring = part.found.facts, form.built_in, part.cut.sites[0].score.place
    is_exact = all(each.change for each in part.found.faults)  # beside other faults, these two are guesses
    words = count(form.heads, "head") + (f" that share {count(form.key_heads, 'key')}" if form.key_heads else "")
    yield Trait("heads", [form.heads, form.key_heads or form.heads] if is_exact else None, words, scoring, True)
    words = "the usual scale, 1 / sqrt(head width)" if form.scale is None else f"scores times {form.scale:.4g}"
    yield Trait("scale", (form.scale or "usual") if is_exact else None, words, _place(part, SCALE, OTHER_SCALE), True)
    if reach and reach.causal:
        yield Trait("causal mask", True, "a causal mask", scoring)
    if reach and (reach.window or reach.chunk):
        yield Trait("window", [reach.window, reach.chunk], facts["window"], _place(part, WINDOW))
    yield from (_step(part, step) for step in form.steps)
    kinds = [type(each) for each in form.steps if isinstance(each, Rotary | HeadNorm)]
    if "positions" in facts and Rotary not in kinds:  # a faulty rotation has no formula
        yield from [Trait("rotary", None, "")] * bool(part.found.faults)
    if Rotary in kinds and HeadNorm in kinds:
        when = "after" if kinds[0] is Rotary else "before"
        yield Trait("order", when, f"the norm on queries and keys {when} the rotation", _place(part, QK_NORM), True)


def _step(part: Part, step: Step) -> Trait:
    facts = part.found.facts
    match step:
        case Rotary():
            words = f"rotary {_frequencies(torch.tensor(step.frequencies))} on {2 * len(step.frequencies[0])} features"
            words += f", times {step.gain:.4g}" * (abs(step.gain - 1) > 1e-3)
            return Trait("rotary", plain(step), words, _place(part, ROTARY))
        case HeadNorm():
            words = f"{facts[f'{step.name} norm']}, with eps {step.norm.eps:g}"
            return Trait(f"norm on the {WORDS[step.name]}", plain(step), words, _place(part, QK_NORM))
        case DistanceBias():
            buckets = {f"distance {step.nearest + n}": bucket for n, bucket in enumerate(step.buckets)}
            value = buckets | {"factor": step.times}
            return Trait("bias by distance", value, facts["positions"], _place(part, BY_DISTANCE))
        case Slopes():
            return Trait("ALiBi", plain(step), facts["positions"], _place(part, ALIBI))
        case Cap():
            return Trait("cap on the scores", plain(step), facts["cap"], _place(part, CAPPED))
        case Clip():
            return Trait(f"clip on the {WORDS[step.name]}", plain(step), facts["clip"], _place(part, CLIPPED))
        case ThroughLatent():
            return Trait(f"{step.names} latent", plain(step), facts[f"{step.names} latent"], _place(part, LATENT))
    topic = type(step).__name__.lower()
    return Trait(topic, plain(step), facts.get(topic, topic), _place(part))


def _place(part: Part, *causes: Cause) -> Place:
    """Where one of these was seen, or else the heart of the stage."""
    for each in part.found.deviations:
        if each.cause in causes and each.nodes:
            return line_of(each.cause, each.nodes, part.path)
    return part.cut.sites[0].score.place if isinstance(part.cut, AttentionCut) else part.cut.nodes[0].place


def _wiring(reading: Reading) -> Iterator[Trait]:
    assert reading.wiring
    for side, walk in reading.wiring.walks.items():
        layers, place = reading.layers_of(walk), _place(walk.sublayers[0])
        yield Trait(f"{side} layers", layers, count(layers, "layer"), Place(), True)
        if any(walk.own_norm.values()):
            words = f"its norms {'before the sublayers' if walk.norm_first else 'after the residual sums'}"
            yield Trait(f"{side} norms", walk.norm_first, words, place, True)
        for norm, topic in (walk.lead, "norm before the first layer"), (walk.final, "norm after the last layer"):
            words = f"{'a' if norm else 'no'} {topic}"
            yield Trait(f"{side} {topic}", bool(norm), words, _place(norm) if norm else Place(), True)
        sums = sorted(walk.multipliers) or [(1.0, 1.0)]
        words = ", ".join(f"residual sums of {kept:.4g} x + {own:.4g} f(x)" for kept, own in sums)
        yield Trait(f"{side} residual", plain(tuple(sums)), words, place, True)
    for part, seen in reading.wiring.seen:
        if seen.cause is PARALLEL or (seen.cause is READS_EARLY and part.sort is Sort.FF):
            yield Trait("parallel block", True, "a feed-forward that reads the attention's input", _place(part))
        elif seen.cause.severity == "variant" and seen.cause is not MULTIPLIED:
            yield Trait(f"design {seen.cause.id}", True, f"the design {seen.cause.id}", _place(part))


def _positions(reading: Reading, stream: str, encoding: Encoding) -> Iterator[Trait]:
    positions = encoding.positions
    if not positions.returns_table:
        words = f"words times {positions.scale:.4g}" if abs(positions.scale - 1) > 1e-6 else "unscaled words"
        yield Trait("word scale", positions.scale, words, positions.place, True)
    if positions.fit:
        form = positions.fit.form
        layout = "in halves" if form.halves else "interleaved"
        words = f"sinusoids {layout}, of base {form.base:,g}, from position {form.first}"
        yield Trait("sinusoids", [form.base, form.first, form.halves], words, positions.place, True)
    if positions.learned and (first := _first_row(reading, stream)) is not None:
        yield Trait("first position", first, f"positions that start at row {first}", positions.place, True)


def _first_row(reading: Reading, stream: str) -> int | None:
    """Of a learned table: the row that the first word gets."""
    front = reading.fronts.get(stream)
    steps = [node for node in ancestors([front.entry] if front else []) if not node.streams]
    lookups = [(step, parent) for step in steps for parent in step.parents if parent.parameter is not None]
    for node, table in lookups:
        if table.value.squeeze().shape[1:] == node.value.shape[-1:]:
            numbers = torch.arange(table.size).view_as(table.value) // node.value.shape[-1]
            rows = replay(node, {table: numbers.double()}).flatten()
            if rows.min() < rows.max() and torch.equal(rows, rows.round()):
                return int(rows[0])
    return None


def _head(reading: Reading) -> Iterator[Trait]:
    place = next((node.place for each in reading.head.deviations for node in reversed(each.nodes)), Place())
    yield from (Trait(topic, words, words, place) for topic, words in reading.head.facts.items() if topic != "tied")

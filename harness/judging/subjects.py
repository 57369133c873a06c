"""Put a module that has been analysed behind the interface that the clauses use."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from ..analysis import Analysis
from ..calling.calls import runs_at
from ..calling.convention import Convention, Filler
from ..calling.hints import stated_pad_ids
from ..core.case import Case, Sizes
from ..core.clause import Need
from ..core.compare import COARSE, tolerance_for
from ..core.design import Design
from ..core.formula import Attention, Sinusoid
from ..core.subject import Subject
from ..reading.masks.read import Masks
from ..reading.measures import measured, mixtures
from ..reading.parameters import UNUSED, idle_parameters, looped
from ..reading.parts.feedforward.experts_cut import ExpertsCut
from ..reading.parts.fit import changed
from ..reading.subject import (
    knows_places,
    layers_subject,
    model_subject,
    module_subject,
    padded_streams,
    widened,
    widened_gradients,
)
from ..reading.wiring.encodings import Encoding
from ..reading.wiring.formula import design_of, slots_of


@dataclass(frozen=True)
class Subjects:
    layers: Subject | None = None  # the attention, layer or stacks
    encodings: tuple[Subject, ...] = ()
    model: Subject | None = None
    module: Subject | None = None  # the whole as a black box, where it takes vectors and is more than its layers
    padded: Subject | None = None  # the layers under padding, where their formula knows none
    exercised: set[str] = field(default_factory=set)  # the options that the clauses have passed so far

    @property
    def all(self) -> list[Subject]:
        return [each for each in (self.padded, self.layers, *self.encodings, self.model, self.module) if each]


def subjects_of(analysis: Analysis, allowed: Collection[str] = ()) -> Subjects:
    """The faults that are `allowed` enter the formula."""
    reading, masks = analysis.reading, analysis.masks
    if masks is None:
        return Subjects()
    layers = _layers(analysis, masks, allowed) if reading.wiring and reading.wiring.kind else None
    model = _model(analysis, masks) if reading.convention.tokens and reading.kind != "positional" else None
    encodings = [_encoding(analysis, each, allowed) for each in reading.encodings.values() if each.adds_positions]
    is_more = not (model or reading.kind == "positional") and (reading.ends or not layers)
    has_rows = reading.whole.output.value.shape[:1] == (reading.convention.sizes.batch,)
    module = _module(analysis, masks) if is_more and has_rows else None
    padded = None
    if layers and masks.padded and reading.convolutions:
        padded = replace(layers, design=None, slots={}, padded=padded_streams(masks, layers.widths))
    subjects = Subjects(layers, tuple(encodings), model, module, padded)
    if whole := model or module or layers:
        _give_options(whole, masks.convention, subjects.exercised)
        whole.frozen = (*analysis.borrowed.frozen,)
    return subjects


def _module(analysis: Analysis, masks: Masks) -> Subject:
    subject = module_subject(analysis.borrowed, masks.convention)
    return replace(subject, causal=analysis.causal, samples=masks.convention.samples)


def _give_options(subject: Subject, convention: Convention, exercised: set[str]) -> None:
    def call_with(case: Case, values: Mapping[str, Any]) -> Tensor:
        output = widened(convention.given({name: Filler.of(value) for name, value in values.items()}))(case)
        exercised.update(values)
        return output

    taken = {*convention.streams, *convention.channels}
    subject.options = {name: each for name, each in convention.parameters.items() if name not in taken}
    subject.call_with, subject.returned = call_with, widened(convention.main_output)


def _exempt(analysis: Analysis, allowed: Collection[str] = ()) -> tuple[Tensor, ...]:
    """The parameters that need not get a gradient: frozen, spare, or of an expert that no token may choose."""
    borrowed, reading = analysis.borrowed, analysis.reading
    blamed = UNUSED.id not in allowed and any(finding.cause is UNUSED for finding in analysis.findings)
    idle = () if blamed else idle_parameters(borrowed, reading.whole).values()
    homes = [f"{part.path}.".lstrip(".") for part in reading.parts if isinstance(part.cut, ExpertsCut) or not part.form]
    routed = [each for each in borrowed.parameters if borrowed.paths[id(each)].startswith(tuple(homes))]
    return *borrowed.frozen, *idle, *(routed if reading.is_whole else borrowed.parameters)


def _layers(analysis: Analysis, masks: Masks, allowed: Collection[str]) -> Subject:
    borrowed, reading = analysis.borrowed, analysis.reading
    assert reading.wiring
    subject, slots = layers_subject(borrowed, reading, masks), slots_of(reading.wiring)
    held = {id(each) for slot in slots.values() if slot.writable for each in slot.parameters}
    if held <= borrowed.paths.keys():
        subject.slots, subject.design = slots, design_of(reading.wiring, allowed)
        again = {slot.start for part in looped(borrowed, reading.wiring) for slot in part.slots.values()}
        subject.computed = frozenset(role for role, slot in slots.items() if not slot.writable or slot.start in again)
    subject.exempt = _exempt(analysis, allowed)
    if reading.ends:
        subject.exempt += tuple(each for each in borrowed.parameters if id(each) not in held)
    subject.tolerance = tolerance_for(reading.error)
    subject.measured, subject.mixtures = measured(borrowed, reading, masks, subject), mixtures(borrowed, reading)
    variant = any(each.severity == "variant" or each.id in allowed for each in reading.wiring.findings)
    in_torch = subject.design is not None and not variant and _is_torchs(subject.design, subject)
    shorter = (Sizes(subject.sizes.batch, *lengths) for lengths in ((2, 3), (3, 2)))
    built_in = any(isinstance(part.form, Attention) and part.form.built_in for part in reading.attentions)
    offers = {
        Need.TORCH: in_torch,
        Need.BARE: in_torch and subject.design is not None and _is_bare(subject.design, subject),
        Need.UNORDERED: masks.heard and not built_in and not knows_places(reading),
        Need.ANY_LENGTH: masks.heard and all(runs_at(borrowed, reading.convention, sizes) for sizes in shorter),
    }
    return replace(subject, offers=frozenset(need for need, met in offers.items() if met))


def _encoding(analysis: Analysis, encoding: Encoding, allowed: Collection[str]) -> Subject:
    """As x + table, whether the module scales x first or returns the table alone."""
    positions, borrowed = encoding.positions, analysis.borrowed
    scale = positions.scale if abs(positions.scale) > COARSE else 1

    def call(case: Case) -> Tensor:
        if positions.returns_table:
            return case.x + encoding.call(case)
        return encoding.call(case.map_inputs(lambda x: x / scale))

    subject = Subject(borrowed.module, "positional", widened(call), {"x": encoding.width}, exempt=_exempt(analysis))
    subject.differentiate = widened_gradients
    noted = any(finding.severity == "note" for finding in encoding.findings)
    if not (positions.learned or noted or positions.rounding):
        fit = positions.fit
        meant = [each for each in fit.deviations if each.cause.id in allowed] if fit else []
        subject.table = changed(fit.intended, meant) if fit else Sinusoid()
    return replace(subject, sizes=encoding.sizes, tolerance=COARSE)


def _model(analysis: Analysis, masks: Masks) -> Subject:
    borrowed, reading, convention = analysis.borrowed, analysis.reading, masks.convention
    subject = model_subject(borrowed, reading, masks, stated_pad_ids(borrowed.module, analysis.hints))
    output, sizes = reading.whole.output.value, convention.sizes
    source = "memory" if "memory" in convention.widths else "x"
    longer = replace(sizes, **{"length" if source == "x" else "memory_length": sizes.of(source) + 2})
    paddable = source in subject.padded and source in convention.tokens
    offers = {
        Need.EACH_POSITION: output.ndim == 3 and output.shape[1] == sizes.length,
        Need.ANY_LENGTH: paddable and runs_at(borrowed, convention, longer),
    }
    offered = frozenset(need for need, met in offers.items() if met)
    return replace(subject, offers=offered, causal=analysis.causal, exempt=_exempt(analysis))


def _is_torchs(design: Design, subject: Subject) -> bool:
    """Four projections in every attention and, in a layer, a norm for every sublayer."""
    attentions = [name for name, form in design.forms.items() if isinstance(form, Attention)]
    projected = all(f"{name}.{role}.weight" in subject.slots for name in attentions for role in ("q", "k", "v", "out"))
    normed = all(name.endswith("_norm") or f"{name}_norm" in design.forms for name in design.forms)
    return projected and (normed or subject.kind == "attention")


def _is_bare(design: Design, subject: Subject) -> bool:
    extra_keys = design.attentions[0].zero_key or "attention.k.extra" in subject.slots
    alone = len(design.stages) == 1 and design.output == {"attention": 1}
    return alone and len(set(subject.widths.values())) == 1 and not extra_keys

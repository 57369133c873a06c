"""Everything that can be learnt about a borrowed module before the clauses run: its subjects and its findings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.case import SIDES, SITES, Case, Sizes
from ..core.clause import Need
from ..core.compare import COARSE, EXACT
from ..core.formula import Attention, Sinusoid
from ..core.subject import Subject
from ..core.weights import members
from ..discovery.borrow import Borrowed
from ..discovery.calls import runs
from ..discovery.convention import UNBATCHED, Filler
from ..discovery.hints import BadHint, Hints, stated_pad_ids
from ..discovery.ops import Widen
from ..discovery.trace import Trace
from . import behaviour, parameters, surroundings
from .causality import causality
from .causes import FLOAT32, Cause, Finding
from .channels import Masks
from .masks import Listener
from .positions import LEARNED, NUMBERING
from .reading import Encoding, Reading, best_reading
from .training import dropout_faults

HEAD_COUNT = Cause(
    "attention.head-count",
    "It computes with {}.",
    "The features should be cut into as many heads as it was built for.",
    "Reshape to [batch, length, heads, head width], in that order.",
    at=("view", "reshape", "unflatten"),
)
STATES_HEADS = re.compile(r"(n|num|nb|number)?_?(of_)?(attention_|attn_)?heads?(_num|_count)?|h", re.I).fullmatch


def widened(call: Callable[[Case], Tensor]) -> Callable[[Case], Tensor]:
    def run(case: Case) -> Tensor:
        with Widen():
            return call(case)

    return run


@dataclass
class Examination:
    borrowed: Borrowed
    hints: Hints
    progress: Callable[[str], object] = lambda step: None
    masks: Masks | None = None
    findings: list[Finding] = field(default_factory=list)
    body: Subject | None = None  # the attention, layer or stacks
    model: Subject | None = None
    encodings: list[Subject] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.progress("finding a call and reading the stages")
        self.borrowed.randomise(0)
        self.reading = reading = best_reading(self.borrowed, self.hints)
        for stage in reading.stages:
            if self.hints.heads and stage.attends and stage.picture and stage.picture[1].shape[-1] % self.hints.heads:
                raise BadHint(f"heads is {self.hints.heads}, which does not divide the width {stage.picture[1].shape[-1]}")
        self.stated = stated_pad_ids(self.borrowed.module, self.hints)
        if reading.kind is None and not any(stage.attends for stage in reading.stages):
            self.findings = reading.findings
            return
        self.progress("probing the masks")
        self._probe_masks()
        self.progress("confirming on fresh weights")
        self.borrowed.randomise(1)
        convention = self.masks.convention if self.masks else reading.convention
        self.reading = reading = Reading(self.borrowed, convention, reading.explainer, self.hints, seed=1)
        self.findings = [*reading.findings, *self.findings, *self._observations()]
        self.encodings = [self._encoding(each) for each in reading.encodings.values()]
        self.body = self._body() if reading.wiring and reading.wiring.kind else None
        self.model = self._model() if reading.kind == "model" else None

    @property
    def subjects(self) -> list[Subject]:
        return [each for each in (self.body, *self.encodings, self.model) if each]

    def _probe_masks(self) -> None:
        reading = self.reading
        attentions = [stage for stage in reading.stages if stage.attends]
        if not (reading.wiring and attentions and all(stage.takes_masks for stage in attentions)):
            return
        self.masks = masks = Masks(
            reading.convention,
            lambda convention, case: Trace(self.borrowed, reading.body(convention), case),
            reading.body_case,
            Listener([(stage, reading.wiring.site(stage)) for stage in attentions]),
        )
        masks.read_arguments()
        masks.read_pad_ids(self.stated)
        takes_masks = any("mask" in name for name in masks.idle)
        masks.judge_padding(bool(reading.convention.tokens and self.stated) and not takes_masks)
        self.findings += [*masks.findings, *causality(reading, masks)]

    def _observations(self) -> Iterator[Finding]:
        borrowed, reading = self.borrowed, self.reading
        convention, whole = reading.convention, reading.whole
        yield from parameters.hidden(borrowed)
        yield from parameters.built_in_forward(borrowed, whole)
        yield from parameters.shared(reading.stages)
        tables = [id(p.parameter) for front in reading.fronts.values() for p in front.start.parents if p.parameter is not None]
        yield from parameters.unused(borrowed, whole, reading.stages, bool(reading.ends), len(set(tables)) < len(tables))
        yield from behaviour.dropout_in_eval(whole)
        yield from behaviour.fill_thrown_away(self._masked_trace())
        yield from behaviour.state_kept(borrowed, convention, convention.case(1), convention.case(2))
        yield from behaviour.input_changed(borrowed, convention, convention.case(1))
        yield from dropout_faults(borrowed, reading.body(convention), reading.trace.case)
        yield from surroundings.head_softmax(whole) if reading.ends else ()
        yield from surroundings.table_left_behind(borrowed, whole) if reading.encodings else ()
        yield from self._size_limits()
        yield from self._head_counts()
        if reading.kind == "positional" and reading.encodings["x"].positions.learned:
            yield LEARNED.seen()
        if (error := self._error) > EXACT:
            yield FLOAT32.seen(f"{error:.0e}")

    def _masked_trace(self) -> Trace:
        """With a neutral mask in every argument that turned out to have no effect."""
        probes = self.masks.unheard if self.masks else []
        return probes[0] if probes else self.reading.whole

    @property
    def _error(self) -> float:
        return max((stage.fit.error for stage in self.reading.stages if stage.fit and stage.holds), default=0.0)

    def _size_limits(self) -> Iterator[Finding]:
        convention, sizes = self.reading.convention, self.reading.convention.sizes
        if any(isinstance(each, Filler) and each.size_bound for each in convention.arguments.values()):
            return
        if convention.layout != UNBATCHED and self._runs(replace(sizes, batch=sizes.batch + 1)):
            yield from behaviour.crash(self.borrowed, behaviour.ONE_ROW, convention, convention.case(0, replace(sizes, batch=1)))
        shorter, causal = sizes.length - 1, self.reading.kind == "attention" and self.masks and self.masks.causal
        tied = "memory" in convention.widths and sizes.length == sizes.memory_length
        if tied and not (causal or self.reading.is_unreadable) and self._runs(Sizes(sizes.batch, shorter, shorter)):
            unequal = convention.case(0, replace(sizes, length=shorter))
            yield from behaviour.crash(self.borrowed, behaviour.EQUAL_LENGTHS, convention, unequal)

    def _runs(self, sizes: Sizes) -> bool:
        self.borrowed.reset()
        return runs(self.reading.convention, self.reading.convention.case(0, sizes))

    def _head_counts(self) -> Iterator[Finding]:
        parts = members(self.borrowed.module)
        for stage in self.reading.stages:
            if stage.attends and stage.fit and stage.holds and len(stage.cut.firsts) <= 3:  # type: ignore[union-attr]
                own = vars(parts.get(stage.path, self.borrowed.module))
                stated = [value for name, value in own.items() if STATES_HEADS(name) and type(value) is int]
                stated, found = [self.hints.heads] if self.hints.heads else stated, stage.fit.base.heads
                if stated and found not in stated and not stage.fit.deviations:
                    evidence = f"Confirmed: the formula with {found} reproduces this stage's output."
                    yield stage.finding(HEAD_COUNT, f"{found} head{'s' * (found > 1)}, not {stated[0]}", evidence)

    def _subject(self, kind: str, call: Callable[[Case], Tensor], widths: dict[str, int]) -> Subject:
        """What all of the module's subjects have in common."""
        convention, masks = self.reading.convention, self.masks
        subject = Subject(self.borrowed.module, kind, widened(call), widths, sizes=convention.sizes)
        spare = parameters.idle_parameters(self.borrowed, self.reading.whole).values()
        faulted = any(finding.cause is parameters.UNUSED for finding in self.findings)
        subject.exempt = (*self.borrowed.frozen, *(() if faulted else spare))
        if masks and kind != "positional":
            subject.padded = tuple(stream for stream in widths if any(SITES[site][1] == stream for site in masks.padded))
            subject.paired = tuple(site for site in SITES if site in masks.paired)
            subject.causal = "self" in masks.causal or (kind == "attention" and bool(masks.causal))
            subject.sides = ("right",) if any(each.axes == "b" for each in convention.channels.values()) else SIDES
        return subject

    def _body(self) -> Subject:
        reading, wiring = self.reading, self.reading.wiring
        assert wiring and wiring.kind
        subject = self._subject(wiring.kind, reading.body(reading.convention), reading.widths)
        slots = {f"{stage.name}.{part}": slot for stage in reading.stages for part, slot in stage.slots.items() if slot}
        held = {id(parameter) for slot in slots.values() for parameter in slot.parameters}
        if held <= self.borrowed.paths.keys():
            subject.slots, subject.design = slots, wiring.design()
        if reading.ends:
            subject.exempt = tuple(parameter for parameter in self.borrowed.parameters if id(parameter) not in held)
        subject.tolerance = COARSE if self._error > EXACT / 100 else EXACT
        design, sizes = subject.design, subject.sizes
        variants = any(finding.severity == "variant" and finding.stages != ["positions"] for finding in self.findings)
        named = {name.removesuffix("_norm") for name in design.forms if name.endswith("_norm")} if design else set()
        normed = bool(design) and all(name.endswith("_norm") or name in named for name in design.forms)  # type: ignore[union-attr]
        square = bool(design) and all(f"{name}.{role}.weight" in slots for name, form in design.forms.items() if isinstance(form, Attention) for role in ("q", "k", "v", "out"))  # type: ignore[union-attr]
        comparable = square and not variants and (normed or wiring.kind == "attention")
        plain = comparable and design is not None and len(design.stages) == 1 and design.output == {"attention": 1}
        offers = {
            Need.TORCH: comparable,
            Need.BARE: plain and len(set(subject.widths.values())) == 1 and not (design and design.attentions[0].zero_key) and "attention.k.extra" not in slots,
            Need.UNORDERED: bool(self.masks and not self.masks.causal),
            Need.ANY_LENGTH: bool(self.masks) and all(self._runs(Sizes(sizes.batch, *pair)) for pair in ((2, 3), (3, 2))),
        }
        subject.offers = frozenset(need for need, met in offers.items() if met)
        return subject

    def _encoding(self, encoding: Encoding) -> Subject:
        positions = encoding.positions

        def call(case: Case) -> Tensor:
            if positions.returns_table:
                return case.x + encoding.call(case)
            return encoding.call(case.map_inputs(lambda x: x / (positions.scale if abs(positions.scale) > COARSE else 1)))

        subject = replace(self._subject("positional", call, {"x": encoding.width}), sizes=encoding.sizes, tolerance=COARSE)
        numbered = [finding for finding in self.findings if finding.cause is NUMBERING]
        fixed = numbered and not self._runs(Sizes(encoding.sizes.batch, 2, 2))
        for finding in numbered if fixed else ():  # with one length only, any distinct rows will do
            finding.severity = "note"
        if not (positions.learned or fixed or self.borrowed.rounding):
            subject.table = positions.fit.intended if positions.fit else Sinusoid()
        return subject

    def _model(self) -> Subject:
        convention, output = self.reading.convention, self.reading.whole.output.value
        subject, sizes = self._subject("model", convention, dict(convention.widths)), convention.sizes
        source = "memory" if "memory" in convention.widths else "x"
        usable = [each for each in self.stated if each < min(convention.widths[stream] for stream in convention.tokens)]
        subject.pad_id = convention.pad_ids.get(source, usable[0] if usable else None)
        subject.vectors = tuple(stream for stream in convention.widths if stream not in convention.tokens)
        longer = replace(sizes, **{"length" if source == "x" else "memory_length": sizes.of(source) + 2})
        offers = {
            Need.EACH_POSITION: output.ndim == 3 and output.shape[1] == sizes.length,
            Need.ANY_LENGTH: source in subject.padded and source in convention.tokens and self._runs(longer),
        }
        subject.offers = frozenset(need for need, met in offers.items() if met)
        return subject



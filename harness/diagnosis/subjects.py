"""Put a module that has been read behind the interface that the clauses use."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from ..core.case import SIDES, SITES, Case, Sizes
from ..core.causes import Finding
from ..core.clause import Need
from ..core.compare import COARSE, EXACT
from ..core.design import Design
from ..core.formula import Attention, Sinusoid
from ..core.subject import Subject
from ..tracing.ops import Widen
from .channels import Masks
from .parameters import UNUSED, idle_parameters
from .reading import Encoding, Reading


@dataclass
class Subjects:
    reading: Reading
    masks: Masks | None
    findings: list[Finding]

    def _subject(self, kind: str, call: Callable[[Case], Tensor], widths: dict[str, int]) -> Subject:
        def widened(case: Case) -> Tensor:
            with Widen():
                return call(case)

        borrowed, convention, masks = self.reading.borrowed, self.reading.convention, self.masks
        subject = Subject(borrowed.module, kind, widened, widths, sizes=convention.sizes, exempt=(*borrowed.frozen,))
        if not any(finding.cause is UNUSED for finding in self.findings):
            subject.exempt += (*idle_parameters(borrowed, self.reading.whole).values(),)
        if masks and kind != "positional":
            subject.padded = tuple(each for each in widths if any(SITES[site][1] == each for site in masks.padded))
            subject.paired = tuple(site for site in SITES if site in masks.paired)
            subject.causal = "self" in masks.causal or (kind == "attention" and bool(masks.causal))
            subject.sides = ("right",) if any(each.axes == "b" for each in convention.channels.values()) else SIDES
        return subject

    def body(self) -> Subject | None:
        """The attention, layer or stacks."""
        reading, wiring, borrowed = self.reading, self.reading.wiring, self.reading.borrowed
        if not (wiring and wiring.kind):
            return None
        subject = self._subject(wiring.kind, reading.body(reading.convention), reading.widths)
        slots = {f"{stage.name}.{part}": slot for stage in reading.stages for part, slot in stage.slots.items() if slot}
        held = {id(parameter) for slot in slots.values() for parameter in slot.parameters}
        if held <= borrowed.paths.keys():
            subject.slots, subject.design = slots, wiring.design()
        if reading.ends:
            subject.exempt = tuple(parameter for parameter in borrowed.parameters if id(parameter) not in held)
        subject.tolerance = COARSE if reading.error > EXACT / 100 else EXACT
        variant = any(each.severity == "variant" and each.stages != ["positions"] for each in self.findings)
        in_torch = subject.design is not None and not variant and _is_torchs(subject.design, subject)
        shorter = (Sizes(subject.sizes.batch, *lengths) for lengths in ((2, 3), (3, 2)))
        offers = {
            Need.TORCH: in_torch,
            Need.WRITABLE: True,
            Need.BARE: in_torch and subject.design is not None and _is_bare(subject.design, subject),
            Need.UNORDERED: self.masks is not None and not self.masks.causal,
            Need.ANY_LENGTH: self.masks is not None and all(map(reading.runs_at, shorter)),
        }
        return replace(subject, offers=frozenset(need for need, met in offers.items() if met))

    def encoding(self, encoding: Encoding) -> Subject:
        """As x + table, whether the module scales x first or returns the table alone."""
        positions = encoding.positions
        scale = positions.scale if abs(positions.scale) > COARSE else 1

        def call(case: Case) -> Tensor:
            if positions.returns_table:
                return case.x + encoding.call(case)
            return encoding.call(case.map_inputs(lambda x: x / scale))

        subject = self._subject("positional", call, {"x": encoding.width})
        noted = any(finding.severity == "note" for finding in positions.findings)
        if not (positions.learned or noted or positions.rounding):
            subject.table = positions.fit.intended if positions.fit else Sinusoid()
        return replace(subject, sizes=encoding.sizes, tolerance=COARSE)

    def model(self, stated_pad_ids: list[int]) -> Subject | None:
        if self.reading.kind != "model":
            return None
        convention, output = self.reading.convention, self.reading.whole.output.value
        subject, sizes = self._subject("model", convention, dict(convention.widths)), convention.sizes
        source = "memory" if "memory" in convention.widths else "x"
        usable = (each for each in stated_pad_ids if all(each < convention.widths[s] for s in convention.tokens))
        subject.pad_id = convention.pad_ids.get(source, next(usable, None))
        subject.vectors = tuple(stream for stream in convention.widths if stream not in convention.tokens)
        longer = replace(sizes, **{"length" if source == "x" else "memory_length": sizes.of(source) + 2})
        offers = {
            Need.EACH_POSITION: output.ndim == 3 and output.shape[1] == sizes.length,
            Need.ANY_LENGTH: source in subject.padded and source in convention.tokens and self.reading.runs_at(longer),
        }
        return replace(subject, offers=frozenset(need for need, met in offers.items() if met))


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

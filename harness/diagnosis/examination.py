"""Everything that can be learnt about a borrowed module before the clauses run: its subjects and its findings."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ..calling.convention import UNBATCHED, Filler
from ..calling.hints import BadHint, Hints, stated_pad_ids
from ..core.case import Sizes
from ..core.causes import FLOAT32, UNREADABLE, Cause, Finding
from ..core.compare import EXACT
from ..core.evidence import Evidence
from ..core.subject import Subject
from ..core.weights import members
from ..probes.precision import own_precision
from ..tracing.borrow import Borrowed
from ..tracing.trace import Trace
from ..usage.examine import examine_usage
from . import behaviour, parameters, surroundings
from .causality import causality
from .channels import Masks
from .choice import best_reading
from .listener import Listener
from .positions import LEARNED
from .reading import Reading
from .subjects import Subjects
from .training import dropout_faults

HEAD_COUNT = Cause(
    "attention.head-count",
    "It computes with {}.",
    "The features should be cut into as many heads as it was built for.",
    "Reshape to [batch, length, heads, head width], in that order.",
    at=("view", "reshape", "unflatten"),
)
STATES_HEADS = re.compile(r"(n|num|nb|number)?_?(of_)?(attention_|attn_)?heads?(_num|_count)?|h", re.I).fullmatch


@dataclass
class Examination:
    borrowed: Borrowed
    hints: Hints
    progress: Callable[[str], object] = lambda step: None
    masks: Masks | None = None
    findings: list[Finding] = field(default_factory=list)
    body: Subject | None = None  # the attention, layer or stacks
    model: Subject | None = None
    evidence: list[Evidence] = field(default_factory=list)
    encodings: list[Subject] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.progress("finding a call and reading the stages")
        self.borrowed.randomise(0)
        self.reading = reading = best_reading(self.borrowed, self.hints)
        for stage in reading.stages:
            if self.hints.heads and stage.attends and stage.picture and stage.picture[1].shape[-1] % self.hints.heads:
                raise BadHint(
                    f"heads is {self.hints.heads}, which does not divide the width {stage.picture[1].shape[-1]}"
                )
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
        subjects = Subjects(reading, self.masks, self.findings)
        self.body, self.model = subjects.body(), subjects.model(self.stated)
        if any(None in stage.slots.values() for stage in reading.stages):
            self.findings.append(UNREADABLE.seen("a weight is computed from parameters, so torch.nn cannot hold it"))
        self.encodings = [subjects.encoding(each) for each in reading.encodings.values()]
        usage, evidence = examine_usage(self.borrowed, convention, self.hints)
        if whole := self.model or self.body:
            whole.usage = usage
        longest = 520 if reading.runs_at(Sizes(1, 520, 520)) else convention.sizes.length
        self.evidence = [evidence, own_precision(self.borrowed, convention, self.body, longest)]
        self.findings += [finding for each in self.evidence for finding in each.findings]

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
        tables = [
            id(p.parameter) for front in reading.fronts.values() for p in front.start.parents if p.parameter is not None
        ]
        yield from parameters.unused(
            borrowed, whole, reading.stages, bool(reading.ends), len(set(tables)) < len(tables)
        )
        yield from behaviour.dropout_in_eval(whole)
        yield from behaviour.fill_thrown_away(self.masks and self.masks.unheard or whole)
        yield from behaviour.state_kept(borrowed, convention, convention.case(1), convention.case(2))
        yield from behaviour.input_changed(borrowed, convention, convention.case(1))
        yield from dropout_faults(borrowed, reading.body(convention), reading.trace.case)
        yield from surroundings.head_softmax(whole) if reading.ends else ()
        yield from surroundings.table_left_behind(borrowed, whole) if reading.encodings else ()
        yield from self._size_limits()
        yield from self._head_counts()
        if reading.kind == "positional" and reading.encodings["x"].positions.learned:
            yield LEARNED.seen()
        if reading.error > EXACT:
            yield FLOAT32.seen(f"{reading.error:.0e}")

    def _size_limits(self) -> Iterator[Finding]:
        convention, sizes = self.reading.convention, self.reading.convention.sizes
        if any(isinstance(each, Filler) and each.size_bound for each in convention.arguments.values()):
            return
        if convention.layout != UNBATCHED and self.reading.runs_at(replace(sizes, batch=sizes.batch + 1)):
            yield from behaviour.crash(
                self.borrowed, behaviour.ONE_ROW, convention, convention.case(0, replace(sizes, batch=1))
            )
        shorter, causal = sizes.length - 1, self.reading.kind == "attention" and self.masks and self.masks.causal
        tied = "memory" in convention.widths and sizes.length == sizes.memory_length
        if not tied or causal or self.reading.is_unreadable:
            return
        if self.reading.runs_at(Sizes(sizes.batch, shorter, shorter)):
            unequal = convention.case(0, replace(sizes, length=shorter))
            yield from behaviour.crash(self.borrowed, behaviour.EQUAL_LENGTHS, convention, unequal)
        elif self.reading.kind == "model":  # its target has one length, but its encoder may take any source
            unequal = convention.case(0, replace(sizes, memory_length=shorter))
            crosses = {stage.path for stage in self.reading.stages if stage.part == "cross"} - {""}
            yield from behaviour.crash(self.borrowed, behaviour.EQUAL_LENGTHS, convention, unequal, crosses)

    def _head_counts(self) -> Iterator[Finding]:
        parts = members(self.borrowed.module)
        for stage in self.reading.stages:
            if stage.attends and stage.fit and stage.holds and len(stage.sublayer.firsts) <= 3:
                own = vars(parts.get(stage.path, self.borrowed.module))
                stated = [value for name, value in own.items() if STATES_HEADS(name) and type(value) is int]
                stated, found = [self.hints.heads] if self.hints.heads else stated, stage.fit.base.heads
                if stated and found not in stated and not stage.fit.deviations:
                    evidence = f"Confirmed: the formula with {found} reproduces this stage's output."
                    yield stage.finding(HEAD_COUNT, f"{found} head{'s' * (found > 1)}, not {stated[0]}", evidence)

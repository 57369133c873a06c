"""Read a module under one way of calling it: its ends, its stages and its positions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..calling.calls import runs
from ..calling.convention import Convention
from ..calling.hints import Hints
from ..core.case import Case, Sizes
from ..core.causes import NOTHING_KNOWN, UNEXPLAINED, UNREADABLE, Cause, Finding
from ..parts.cuts import Cuts, Sublayer
from ..tracing.borrow import Borrowed
from ..tracing.trace import Trace, ancestors
from ..wiring.ends import Ends, Front, Point, exit_of, front_of, is_product, lookup
from .behaviour import scrambled
from .masking import INVERTED
from .positions import NUMBERING, Positions
from .stages import Explained, Explainer
from .wiring import Wiring

STREAMS = {"x": "the target", "memory": "the source"}


@dataclass
class Encoding:
    """A positional encoding, cut out of whatever holds it."""

    call: Callable[[Case], Tensor]
    sizes: Sizes
    width: int
    positions: Positions


@dataclass
class Reading:
    borrowed: Borrowed
    convention: Convention
    explainer: Explainer
    hints: Hints
    seed: int = 0
    fronts: dict[str, Front] = field(default_factory=dict)
    ends: Ends | None = None  # None where the module is its layers and nothing else
    wiring: Wiring | None = None
    encodings: dict[str, Encoding] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.whole = self.trace = Trace(self.borrowed, self.convention, self.convention.case(self.seed))
        self.widths = dict(self.convention.widths)
        for stream, node in self.whole.inputs.items():
            start = lookup(self.whole, stream) if stream in self.convention.tokens else node
            if start and (front := front_of(self.whole, start)):
                self.fronts[stream] = front
        if any(map(is_product, self.whole.nodes)):
            self._read_layers()
        else:
            self._read_encoding()
        self.findings += [finding for each in self.encodings.values() for finding in each.positions.findings]

    @property
    def stages(self) -> list[Explained]:
        return self.wiring.stages if self.wiring else []

    @property
    def kind(self) -> str | None:
        if self.wiring is None:
            return "positional" if self.encodings and not self.is_unreadable else None
        return "model" if self.convention.tokens else self.wiring.kind

    @property
    def is_unreadable(self) -> bool:
        return any(finding.cause is UNREADABLE for finding in self.findings)

    @property
    def faults(self) -> set[Cause]:
        return {finding.cause for finding in self.findings if finding.severity == "fault"}

    @property
    def error(self) -> float:
        """Of the stages that have a formula."""
        return max((stage.fit.error for stage in self.stages if stage.fit and stage.holds), default=0.0)

    @property
    def score(self) -> tuple[float, ...]:
        """Lower makes more sense."""
        unexpected = self.hints.kind not in (None, self.kind)
        return (
            self.wiring is None and not self.kind,
            self.is_unreadable,
            UNEXPLAINED in self.faults,
            INVERTED in self.faults,
            len(self.faults),
            unexpected,
            self.error > 1e-12,
        )

    def runs_at(self, sizes: Sizes) -> bool:
        self.borrowed.reset()
        return runs(self.convention, self.convention.case(0, sizes))

    def body(self, convention: Convention) -> Callable[[Case], Tensor]:
        """The layers alone, from vectors to vectors."""
        ends = self.ends
        return convention if ends is None else lambda case: ends.run(convention, case)

    def body_case(self, convention: Convention, sizes: Sizes, seed: int = 0) -> Case:
        return replace(convention, widths=self.widths, tokens=()).case(seed, sizes)

    def _read_layers(self) -> None:
        sizes, shape = self.convention.sizes, self.whole.output.value.shape
        if len(shape) == 3 and shape[1] == sizes.memory_length != sizes.length:
            self.findings.append(UNREADABLE.seen("its output has the length of the input that it attends to"))
            return
        self._find_ends()
        if self.convention.tokens and not self.ends:
            self.findings.append(
                UNREADABLE.seen("no layers were found between an embedding of each input and the output")
            )
            return
        if self.ends:
            self.widths |= {stream: front.width for stream, front in self.fronts.items()}
            case = self.body_case(self.convention, self.convention.sizes, self.seed)
            self.trace = Trace(self.borrowed, self.body(self.convention), case)
        cuts = Cuts.of(self.trace)
        self.wiring = Wiring(cuts, self.explainer.explain(cuts))
        if any(stage.attends for stage in self.stages):
            for stage in self.stages:
                self.findings += [replace(finding, stages=[stage.name]) for finding in stage.findings]
            self.findings += scrambled(self.whole, cuts)
        self.findings += self.wiring.findings
        for stream, front in self.fronts.items() if self.ends else ():
            self._read_front(stream, front)

    def _find_ends(self) -> None:
        whole, fronts = self.whole, self.fronts
        if fronts.keys() != whole.inputs.keys():
            return
        behind = set(ancestors(front.entry for front in fronts.values()))
        if any(node.op == "embedding" and node.streams and node not in behind for node in ancestors([whole.output])):
            return  # the ids reach the layers by a second route
        if not self.convention.tokens:
            fronts = self.fronts = {stream: _unless_rescaling(front) for stream, front in fronts.items()}
        if (exit := exit_of(whole, fronts)) is None:
            return
        entries = {stream: Point.of(front.entry, whole) for stream, front in fronts.items() if front.entry.op}
        held = [{node.parameter for node in ancestors([end])} for end in (exit, whole.output)]
        layered = any(
            isinstance(cut, Sublayer) and not cut.attends and cut.last.weight for cut in Cuts.of(whole).stages
        )
        if self.convention.tokens or (layered and (entries or len(held[0]) < len(held[1]))):
            self.ends = Ends(self.borrowed.paths, entries, Point.of(exit, whole))

    def _read_front(self, stream: str, front: Front) -> None:
        due = stream in self.convention.tokens and all(stage.fit for stage in self.stages if stage.attends)
        if front.words is not front.entry or (due and front.words is front.start):
            self._cut_out(stream, front, STREAMS[stream] if len(self.fronts) > 1 else "the embeddings")
            encoding = self.encodings[stream]
            if not (due or encoding.positions.table.any()):
                del self.encodings[stream]
        elif due:
            self.findings.append(
                UNREADABLE.seen(f"the embeddings pass through `{front.words.op}`, so positions were not checked")
            )

    def _cut_out(self, stream: str, front: Front, expected_in: str | None) -> None:
        convention, whole = self.convention, self.whole
        entries = {stream: Point.of(front.words, whole)} if front.words.op else {}
        ends = Ends(self.borrowed.paths, entries, Point.of(front.entry, whole))

        def call(case: Case) -> Tensor:
            others = convention.case(0, replace(convention.sizes, batch=len(case.x))).inputs
            return ends.run(convention, Case(others | {stream: case.x}))

        self._encode(stream, call, front.width, expected_in)

    def _encode(self, stream: str, call: Callable[[Case], Tensor], width: int, expected_in: str | None) -> None:
        sizes = replace(self.convention.sizes, length=self.convention.sizes.of(stream))
        case = replace(self.convention, widths={"x": width}, tokens=()).case(self.seed, sizes)
        silent, spoken = (Trace(self.borrowed, call, each) for each in (case.map_inputs(torch.zeros_like), case))
        positions = Positions(silent, spoken, expected_in, self.borrowed.rounding)
        for finding in positions.findings:  # where one length only is allowed, any distinct rows will do
            if finding.cause is NUMBERING and not self.runs_at(Sizes(sizes.batch, 2, 2)):
                finding.severity = "note"
        self.encodings[stream] = Encoding(call, sizes, width, positions)

    def _read_encoding(self) -> None:
        convention, output, sizes = self.convention, self.whole.output.value, self.convention.sizes
        expected_in = "the input" if self.hints.kind == "positional" else None
        front = self.fronts.get("x")
        stages = Cuts.of(self.whole, {front.start: "x"} if front else None).stages
        shaped = output.ndim == 3 and len(output) in (1, sizes.batch) and output.shape[1] == sizes.length
        alone = len(convention.widths) == 1 and not any(isinstance(stage, Sublayer) for stage in stages)
        if not (shaped and alone) or (not convention.tokens and (stages or output.shape[2] != self.widths["x"])):
            self.findings.append(UNREADABLE.seen(NOTHING_KNOWN))
        elif not convention.tokens:
            self._encode("x", convention, output.shape[2], expected_in)
        elif front:
            self._cut_out("x", front, expected_in)
        else:
            self._encode("x", lambda case: convention(convention.case(0, case.sizes)), output.shape[2], expected_in)

    def renaming(self) -> dict[str, str]:
        """Which input is the query, the key and the value shows only once the stages are known."""
        attentions, streams = [stage for stage in self.stages if stage.attends], list(self.convention.widths)
        feed_forwards = sum(stage.part == "ff" for stage in self.stages)
        if len(streams) == 1 or self.convention.tokens or not attentions:
            return {}
        if feed_forwards == len(attentions) and all(len(stage.cut.nodes[-1].streams) > 1 for stage in attentions):
            return dict.fromkeys(streams, "x")
        if feed_forwards:
            return {"value": "memory"} if "value" in streams else {}
        read = [stream for node, _ in attentions[0].sources for stream in node.streams]
        return dict(zip(read, streams, strict=True)) if sorted(read) == sorted(streams) and read != streams else {}


def _unless_rescaling(front: Front) -> Front:
    """Among vectors, only a projection or added positions make a front."""
    steps = ancestors([front.entry], lambda node: bool(node.streams))
    if any(parent.value.numel() > 1 and not parent.streams for node in steps for parent in node.parents):
        return front
    return replace(front, words=front.start, entry=front.start, width=front.start.value.shape[-1])

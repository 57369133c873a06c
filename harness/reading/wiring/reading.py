"""Read a module under one way of calling it: its ends, its parts and its positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from ...calling.convention import Convention
from ...calling.hints import Hints
from ...calling.search import distinct_sizes
from ...calling.tokens import lookup
from ...core.case import Case, Sizes
from ...core.causes import NOTHING_KNOWN, UNREADABLE, Cause, Finding
from ...tracing.borrow import Borrowed
from ...tracing.depth import Stack, repeats_of
from ...tracing.graph import Node, ancestors, between
from ...tracing.trace import Call, Trace, traced
from ..parts.attention.read import MISREAD
from ..parts.cuts import cut, simplified
from ..parts.feedforward.cut import FeedForwardCut
from ..parts.feedforward.experts_cut import ExpertsCut
from ..parts.head import read_head
from ..parts.part import Found, Part, Sort, line_of
from ..parts.read import read_parts
from . import encodings
from .blocks import Walk
from .encodings import Encoding
from .ends import Front, exit_of, first_mixing, front_of, is_cut_into_patches, is_product
from .pooling import attends, pools_soundly
from .scrambling import misplaced, scrambled
from .splice import Ends, Point
from .wiring import Wiring, read_wiring

STREAMS = {"x": "the target", "memory": "the source"}


@dataclass(frozen=True)
class Reading:
    convention: Convention
    whole: Trace
    widths: dict[str, int]  # of the vectors that the layers take
    fronts: dict[str, Front]
    ends: Ends | None = None  # None where the module is its layers and nothing else
    wiring: Wiring | None = None
    encodings: dict[str, Encoding] = field(default_factory=dict)
    head: Found = Found()
    others: tuple[Finding, ...] = ()  # beyond those of the above
    stacks: Sequence[Stack] = ()  # whose later layers were left out

    def count(self, part: Part) -> int:
        """The part, and those that it stands for."""
        return 1 + len(repeats_of(self.stacks, part.path))

    def layers_of(self, walk: Walk) -> int:
        """Each ends in a feed-forward, or in several side by side."""
        pairs = zip_longest(walk.sublayers, walk.sublayers[1:])
        lasts = [each for each, later in pairs if not (later and walk.graph.are_branches(each, later))]
        return sum(self.count(each) for each in lasts if walk.names[each].part == "ff")

    @property
    def trace(self) -> Trace:
        """Of the layers alone."""
        return self.wiring.graph.cuts.flow.trace if self.wiring else self.whole

    @property
    def parts(self) -> list[Part]:
        return self.wiring.parts if self.wiring else []

    @property
    def attentions(self) -> list[Part]:
        return [part for part in self.parts if part.attends]

    @property
    def convolutions(self) -> list[Part]:
        """Their formula knows no mask, so only laws say what they must do under one."""
        return [part for part in self.parts if part.sort is Sort.CONVOLUTION]

    @property
    def findings(self) -> list[Finding]:
        head = [
            each.cause.seen(each.detail, each.evidence, [line_of(each.cause, each.nodes, "")])
            for each in self.head.deviations
        ]
        positions = [finding for each in self.encodings.values() for finding in each.findings]
        return [*(self.wiring.findings if self.wiring else ()), *self.others, *positions, *head]

    @property
    def faults(self) -> set[Cause]:
        return {finding.cause for finding in self.findings if finding.severity == "fault"}

    @property
    def is_whole(self) -> bool:
        return not any(finding.cause.blocks for finding in self.findings)

    @property
    def call_is_known(self) -> bool:
        """Whether every input that was made up has been seen to play its part."""
        convention = self.convention
        takes_only_ids = bool(convention.tokens) and convention.widths.keys() == {*convention.tokens}
        if self.is_whole or convention.is_recorded or takes_only_ids:
            return True
        crosses = any(part.sort is Sort.CROSS and part.form for part in self.parts)
        routes = any(isinstance(part.cut, ExpertsCut) for part in self.parts)
        return bool(self.attentions or routes) and (len(convention.widths) == 1 or crosses)

    @property
    def kind(self) -> str | None:
        if self.wiring is None:
            return "positional" if self.encodings and self.is_whole else None
        return "model" if self.convention.tokens else self.wiring.kind

    @property
    def error(self) -> float:
        """The largest by which a part's formula is off."""
        return max((part.found.error for part in self.parts if part.form), default=0.0)

    def body(self, convention: Convention | None = None) -> Call:
        """The layers alone, from vectors to vectors."""
        ends, convention = self.ends, convention or self.convention
        return convention if ends is None else lambda case: ends.run(convention, case)

    def body_case(self, sizes: Sizes, seed: int = 0) -> Case:
        return self.convention.vectors(self.widths, sizes, seed)

    def unreadable(self, why: str) -> "Reading":
        return replace(self, others=(*self.others, UNREADABLE.seen(why)))


def read(borrowed: Borrowed, convention: Convention, hints: Hints) -> Reading:
    whole = traced(borrowed, convention, convention.case())
    starts = {s: lookup(whole, s) if s in convention.tokens else node for s, node in whole.inputs.items()}
    fronts = {
        stream: front
        for stream, start in starts.items()
        if start and (front := front_of(whole, start, stream in convention.shapes))
    }
    reading = Reading(convention, whole, dict(convention.widths), fronts, stacks=borrowed.stacks)
    if any(map(is_product, whole.nodes)):
        return _read_layers(borrowed, reading)
    encoding = encodings.alone(
        borrowed, convention, whole, fronts.get("x"), "the input" * (hints.kind == "positional") or None
    )
    if encoding and encoding.adds_positions and not (_has_guessed_input(convention) and encoding.findings):
        return replace(reading, encodings={"x": encoding})
    plain = (
        not convention.tokens
        and len(convention.widths) == 1
        and convention.sizes == distinct_sizes(reading.widths["x"])
    )
    if plain and (wiring := wiring_of(borrowed, convention, convention.case())).kind:
        return replace(reading, wiring=wiring)
    return reading.unreadable(NOTHING_KNOWN)


def _has_guessed_input(convention: Convention) -> bool:
    return "x" in convention.streams.values() and convention.makes_up_tensors


def wiring_of(borrowed: Borrowed, call: Call, case: Case, fresh: bool = True) -> Wiring:
    cuts = cut(simplified(traced(borrowed, call, case, fresh)))
    return read_wiring(cuts, read_parts(cuts, borrowed.module))


def _read_layers(borrowed: Borrowed, reading: Reading) -> Reading:
    convention, sizes, shape = reading.convention, reading.convention.sizes, reading.whole.output.value.shape
    if len(shape) == 3 and shape[1] == sizes.memory_length != sizes.length:
        return reading.unreadable("its output has the length of the input that it attends to")
    reading = reading if convention.is_recorded else _with_ends(borrowed, reading)
    if convention.tokens and not reading.ends:
        return reading.unreadable("no layers were found between an embedding of each input and the output")
    try:
        wiring = wiring_of(borrowed, reading.body(), reading.body_case(sizes))
    except MISREAD:  # its behaviour can still be probed
        return replace(reading, ends=None).unreadable("its layers could not be run apart from its ends")
    if reading.ends and not wiring.attentions:
        return replace(reading, ends=None).unreadable("its attention lies outside of what was taken for its layers")
    reshapes = scrambled(reading.whole, wiring.parts) if wiring.attentions else ()
    reshapes = misplaced(reading.whole) if convention.is_recorded else reshapes
    reading = replace(reading, wiring=wiring, others=(*reading.others, *reshapes))
    for stream, front in reading.fronts.items() if reading.ends else ():
        reading = _with_front(borrowed, reading, stream, front)
    return reading


def _with_ends(borrowed: Borrowed, reading: Reading) -> Reading:
    whole, fronts, tokens = reading.whole, reading.fronts, reading.convention.tokens
    behind = set(ancestors(front.entry for front in fronts.values()))
    second_route = any(
        node.op == "embedding" and node.streams and node not in behind for node in ancestors([whole.output])
    )
    if fronts.keys() != whole.inputs.keys() or second_route:
        return reading
    fronts = fronts if tokens else {stream: _unless_rescaling(front) for stream, front in fronts.items()}
    entries = {stream: Point.of(front.entry, whole) for stream, front in fronts.items() if front.entry.op}
    exit = exit_of(whole, fronts)
    if exit is None or not (tokens or _has_surroundings(whole, exit, bool(entries))):
        return replace(reading, fronts=fronts)
    widths = reading.widths | {stream: front.width for stream, front in fronts.items()}
    head = read_head(whole, exit, [front.start for front in fronts.values()])
    stretches = [(front.start, front.entry) for stream, front in fronts.items() if stream in tokens]
    for start, end in stretches + ([] if head.faults else [(exit, whole.output)]):
        if mixing := first_mixing(whole, start, end):
            why = f"positions meet outside its attention layers, in `{mixing.op}`"
            reading = replace(reading, others=(UNREADABLE.seen(why, "", [mixing.place]),))
    for softmax in filter(attends, between([exit], [whole.output])):
        if not pools_soundly(softmax, exit, whole.case.sizes.batch):
            why = "its head has an attention that does not weigh all positions alike"
            reading = replace(reading, others=(*reading.others, UNREADABLE.seen(why, "", [softmax.place])))
    return replace(
        reading, fronts=fronts, widths=widths, ends=Ends(borrowed.paths, entries, Point.of(exit, whole)), head=head
    )


def _has_surroundings(whole: Trace, exit: Node, has_front: bool) -> bool:
    """Whether a module of vectors is layers with something before or after them."""
    held = [{node.parameter for node in ancestors([end])} for end in (exit, whole.output)]
    if not (has_front or len(held[0]) < len(held[1])):
        return False
    return any(
        isinstance(each, ExpertsCut) or (isinstance(each, FeedForwardCut) and each.last) for each in cut(whole).stages
    )


def _with_front(borrowed: Borrowed, reading: Reading, stream: str, front: Front) -> Reading:
    """Positions are due in the words unless an attention has its own, or something unknown may have."""
    plain = all(part.found.is_whole and "positions" not in part.found.facts for part in reading.parts)
    plain &= not (reading.wiring and reading.wiring.graph.cuts.strays)
    shaped = stream in reading.convention.shapes
    due = plain and (is_cut_into_patches(front) if shaped else stream in reading.convention.tokens)
    if front.words is front.placed and not (due and (front.words is front.start or shaped)):
        why = f"the embeddings pass through `{front.words.op}`, so positions were not checked"
        return reading.unreadable(why) if due else reading
    due_in = (STREAMS[stream] if len(reading.fronts) > 1 else "the embeddings") if due else None
    encoding = encodings.in_front(borrowed, reading.convention, reading.whole, stream, front, due_in)
    if not due and encoding.positions.adds_one_vector:  # a segment's embedding, where attention knows the places
        return reading
    return replace(reading, encodings=reading.encodings | {stream: encoding})


def _unless_rescaling(front: Front) -> Front:
    """Among vectors, only a projection or added positions make a front."""
    steps = ancestors([front.entry], lambda node: bool(node.streams))
    if any(parent.size > 1 and not parent.streams for node in steps for parent in node.parents):
        return front
    return replace(front, words=front.start, placed=front.start, entry=front.start, width=front.start.value.shape[-1])

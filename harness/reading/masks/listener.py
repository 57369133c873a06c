"""Hand a module one mask at a time, and see from its trace which keys each attention then hides."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto

import torch
from torch import Tensor

from ...core.case import SITES, additive, blocked
from ...core.formula import Attention, Reach
from ...tracing.graph import Node
from ...tracing.trace import Trace
from ..parts.attention.cut import AttentionCut, find_attentions
from ..parts.attention.features import read_features
from ..parts.attention.grid import weighing_of
from ..parts.attention.mask import Hiding, hiding_of, reaches
from ..parts.attention.read import MISREAD, site_of
from ..parts.cuts import simplified
from ..parts.fit import ways
from ..parts.flow import Flow, flow_of
from ..parts.part import Deviation, Part, Picture
from .causes import JOINED, PLACEMENT, WINDOW_LOST


class Reaction(Enum):
    OBEYS = auto()
    IGNORES = auto()
    INVERTS = auto()
    ON_QUERIES = auto()
    DROPS_CAUSAL = auto()
    DEVIATES = auto()
    UNKNOWN = auto()


@dataclass(frozen=True)
class Answer:
    part: Part
    reaction: Reaction
    deviation: Deviation | None = None
    picture: Picture | None = None
    nodes: tuple[Node, ...] = ()  # where the mask falls, or should
    leaks: bool = False  # whether a key that should be hidden is not

    @property
    def site(self) -> str:
        return site_of(self.part)


def hidings(attentions: list[Part], trace: Trace) -> list[tuple[Hiding, tuple[Node, ...]]] | None:
    """What the same attentions hide in another pass, and the calls that do it. None if they are not found again."""
    flow = flow_of(simplified(trace))
    cuts = list(find_attentions(flow, flow.live))
    try:
        return [_hiding(flow, cut, part) for part, cut in zip(attentions, cuts, strict=True)]
    except MISREAD:
        return None


def _hiding(flow: Flow, cut: AttentionCut, part: Part) -> tuple[Hiding, tuple[Node, ...]]:
    assert part.inside
    known, bias = part.inside.weighing.products, None
    if [site.score.value.shape for site in cut.sites] == [node.value.shape for node in known.nodes]:
        weighing, bias = weighing_of(flow, cut.sites, known.labels, known.shape), part.inside.hiding.bias
    elif not (found := read_features(flow, cut).layout.weighing):
        raise ValueError("its scores cannot be followed")
    else:
        weighing = found
    hiding = hiding_of(weighing, part.inside.scale, part.inside.cap, bias)
    return hiding, (*weighing.scoring.nodes, *weighing.normalising.nodes)


def answers(attentions: list[Part], trace: Trace, hidden: Tensor, keyed: str | None) -> list[Answer] | None:
    """`hidden` is the mask under test. `keyed` names its stream if it is a padding mask."""
    found = hidings(attentions, trace)
    if found is None:
        return None
    padding = trace.case.padding.get(keyed or "")
    return [
        replace(_answer(part, hiding, hidden, padding if keyed == SITES[site_of(part)][0] else None), nodes=nodes)
        for part, (hiding, nodes) in zip(attentions, found, strict=True)
    ]


def _answer(part: Part, hiding: Hiding, given: Tensor, padded_queries: Tensor | None) -> Answer:
    assert part.inside
    now, before = hiding.hidden, part.inside.hiding.hidden
    reach = part.form.built_in if isinstance(part.form, Attention) else None
    own = (
        before if before.shape == now.shape else (reach(*now.shape[2:]) if reach else now.new_zeros(())).expand_as(now)
    )
    real = torch.ones_like(now[..., :1]) if padded_queries is None else ~padded_queries[:, None, :, None]

    def matches(expected: Tensor) -> bool:
        """What a query without keys gets is no fault."""
        counted = (real & ~expected.all(-1, keepdim=True)).expand_as(now)
        return bool(counted.any()) and not bool(((now != expected) & counted).any())

    if torch.equal(now, own):
        return Answer(part, Reaction.IGNORES)
    if given.shape[3] != now.shape[3] or given.shape[2] not in (1, now.shape[2]):
        return Answer(part, Reaction.UNKNOWN)
    picture = (given | own)[-1, 0].double(), now[-1, 0].double()
    if matches(given | own):
        is_new = hiding.deviation and not part.inside.hiding.deviation
        return Answer(part, Reaction.DEVIATES if is_new else Reaction.OBEYS, hiding.deviation, picture)
    reactions = {Reaction.ON_QUERIES: own, Reaction.INVERTS: ~given | own, Reaction.DROPS_CAUSAL: given.expand_as(now)}
    for reaction in (each for each, expected in reactions.items() if matches(expected)):
        return Answer(part, reaction, picture=picture)
    for deviation in (each for each, expected in _deviations(given, own, now, reach) if matches(expected)):
        return Answer(part, Reaction.DEVIATES, deviation, picture)
    return Answer(part, Reaction.UNKNOWN, leaks=bool((given & ~now & real).any()))


def _deviations(given: Tensor, own: Tensor, now: Tensor, reach: Reach | None) -> Iterator[tuple[Deviation, Tensor]]:
    """Each with the keys that it would hide."""
    mask = additive(given.expand(len(now), 1, *now.shape[2:]))
    for way in ways(PLACEMENT, JOINED):
        for joined_before in (False, True):
            placed = (way.change or {})["place"](mask + additive(own[:, :1]) if joined_before else mask, now.shape[1])
            if all(size in (1, wanted) for size, wanted in zip(placed.shape, now.shape, strict=True)):
                yield way, blocked(placed).expand_as(now) | (own & (not joined_before))
    for other in reaches(now, ~given.expand_as(now)):
        if other.causal == bool(reach and reach.causal) and other.window != (reach and reach.window):
            path = "only where a mask is passed" if other.window else "only where no mask is passed"
            yield Deviation(WINDOW_LOST, path), given | other(*now.shape[2:]).expand_as(now)

"""Explain a feed-forward: which of its designs turns the first projections into the last one's input."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....core.causes import design
from ....core.formula import Norm, PerPosition, Weights, project, within
from ....core.weights import Slot
from ..flow import Flow
from ..norm.cut import NormCut, find_norms
from ..norm.read import read_inner_norm
from ..part import Deviation, Found, Part, Sort, Unknown, unknown
from ..slots import vector_slot
from .convolution import read_convolution
from .cut import FeedForwardCut, is_depthwise
from .gated import read_gated
from .hidden import Hidden, hidden_between
from .plain import read_plain

INNER_NORM = design("norm.inside-sublayer", "A norm stands before the last projection of {a sublayer}.")


@dataclass(frozen=True)
class Normed:
    """A feed-forward with a norm before its last projection."""

    inner: PerPosition
    norm: Norm

    def __call__(self, weights: Weights, x: Tensor, dropout: float = 0.0) -> Tensor:
        hidden = self.inner({role: value for role, value in weights.items() if not role.startswith("out.")}, x, dropout)
        return project(self.norm(within(weights, "norm"), hidden), weights, "out")


def read_feed_forward(flow: Flow, cut: FeedForwardCut) -> Part:
    first, last = cut.firsts[0], cut.last
    sources = [(first.source, first.x)]
    if last is None:
        return Part(cut, Sort.LINEAR, sources, found=Found(slots=first.slots("in")))
    if any(map(is_depthwise, cut.core)):
        return read_convolution(cut)
    norms = [norm for norm in find_norms(flow, cut.core) if norm.end.size == last.source.size][-1:]
    skipped = {each.biased: each.node for each in cut.firsts if each.biased} | {each.end: each.source for each in norms}
    hidden = hidden_between({each.node: each.layout for each in cut.firsts}, last.source, last.rows, skipped)
    learned = [
        each for node in hidden.piece.nodes if _is_own(node, cut, norms) for each in node.parents if each.weighty
    ]
    try:
        if not all(torch.equal(each.x, first.x) for each in cut.firsts):
            raise Unknown("a gate that reads another input")
        if any(each.size > 1 for each in learned):
            raise Unknown("further parameters inside the feed-forward")
        form, found = read_hidden(hidden, [each.slots("in") for each in cut.firsts], len(first.rows))
    except Unknown as what:
        return Part(cut, Sort.FF, sources, found=unknown(what))
    # A learned slope of the activation is measured, so it counts as computed.
    found += Found(
        slots=last.slots("out") | {f"activation.{n}": Slot((each.value.flatten(),)) for n, each in enumerate(learned)}
    )
    for norm in norms:
        own, more = inner_norm(norm, "the feed-forward")
        form, found = Normed(form, own or Norm()), found + more
    weights = {role: slot.read() for role, slot in found.slots.items()}
    picture = (form(weights, first.x)[0], last.output[0]) if found.faults else None
    return Part(cut, Sort.FF, sources, form if found.is_whole else None, found, picture)


def read_hidden(hidden: Hidden, firsts: list[dict[str, Slot]], batch: int = 1) -> tuple[PerPosition, Found]:
    """`firsts` holds the slots of each first projection, under the role `in`."""
    form: PerPosition
    if hidden.inputs == hidden.width and len(firsts) == 1:
        form, found = read_plain(hidden, batch)
        slots = firsts[0]
    elif hidden.inputs == 2 * hidden.width:
        form, units, found = read_gated(hidden)
        widths = [layout.shape[1] for layout in hidden.layouts]
        slots = {role: slot for name, own in units.items() for role, slot in _taken(firsts, widths, name, own).items()}
    else:
        raise Unknown("a feed-forward whose projections do not fit each other")
    deviations = [replace(each, nodes=each.nodes or hidden.piece.nodes) for each in found.deviations]
    return form, replace(found, deviations=deviations, slots=slots)


def inner_norm(cut: NormCut, where: str) -> tuple[Norm | None, Found]:
    form, found = read_inner_norm(cut)
    slots = {f"norm.{name}": vector_slot(node) for name, node in (("weight", cut.gain), ("bias", cut.bias)) if node}
    return form, found + Found([Deviation(INNER_NORM, where, None, cut.nodes)], slots=slots)


def _is_own(node: object, cut: FeedForwardCut, norms: list[NormCut]) -> bool:
    return all(node not in each.nodes for each in cut.firsts) and all(node not in norm.nodes for norm in norms)


def _taken(firsts: list[dict[str, Slot]], widths: list[int], role: str, units: Tensor) -> dict[str, Slot]:
    """The rows for some units, which all lie in one projection."""
    second = len(firsts) > 1 and int(units[0]) >= widths[0]
    own = units - widths[0] * second
    return {f"{role}.{key.removeprefix('in.')}": slot.select(own) for key, slot in firsts[second].items()}

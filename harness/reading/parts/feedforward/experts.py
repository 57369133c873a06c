"""Routed experts: the sum of each token's chosen feed-forwards, weighted by the router, and any shared one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....core.causes import design
from ....core.compare import COARSE, difference
from ....core.formula import PerPosition, Weights, project, within
from ....core.weights import Slot
from ....tracing.graph import Node, ancestors, unmoved
from ..fit import confirmed, roundest
from ..flow import Flow
from ..part import Deviation, Found, Part, Sort, Unknown, unknown
from ..slots import vector_slot
from .experts_cut import ExpertsCut
from .experts_weights import read_feed_forwards
from .routing import Routing, routings

EXPERTS = design("feedforward.experts", "The feed-forward is a mixture: {a router picks experts for each token}.")


@dataclass(frozen=True)
class Experts:
    expert: PerPosition
    routing: Routing
    shared: tuple[PerPosition, ...] = ()
    times: float = 1.0
    on_input: bool = False  # whether a share scales the expert's input instead of its result

    def __call__(self, weights: Weights, x: Tensor, dropout: float = 0.0) -> Tensor:
        return self.routed(weights, x) * self.times + self.unrouted(weights, x)

    def routed(self, weights: Weights, x: Tensor) -> Tensor:
        shares = self.routing(project(x, weights, "router"), weights.get("router.selection"))
        total = torch.zeros_like(x)
        for number, share in enumerate(shares.unbind(-1)):
            own, tokens = within(weights, f"expert.{number}"), share != 0
            by = share[tokens][:, None]
            total[tokens] += self.expert(own, x[tokens] * by) if self.on_input else self.expert(own, x[tokens]) * by
        return total

    def unrouted(self, weights: Weights, x: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for number, shared in enumerate(self.shared):
            total = total + shared(within(weights, f"shared.{number}"), x)
        return total * project(x, weights, "shared_gate").sigmoid() if "shared_gate.weight" in weights else total


def read_experts(flow: Flow, cut: ExpertsCut, members: Mapping[str, object]) -> Part:
    router = cut.router
    sources = [(unmoved(router.source), router.x)]
    try:
        expert, shared, found = read_feed_forwards(flow, cut, members)
        found += Found(slots=router.slots("router") | _selection_bias(cut))
        form, more = _read_routing(cut, Experts(expert, Routing(1), shared), found)
    except Unknown as what:
        return Part(cut, Sort.FF, sources, found=unknown(what))
    card = f"{form.routing.chosen} of {router.width} experts by {form.routing}"
    card += f", times {form.times:.4g}" * (form.times != 1) + f", and {len(shared)} shared" * bool(shared)
    return Part(cut, Sort.FF, sources, form, found + more + Found([Deviation(EXPERTS, card)], facts={"experts": card}))


def _read_routing(cut: ExpertsCut, plain: Experts, found: Found) -> tuple[Experts, Found]:
    changes = {name: value for each in found.faults for name, value in (each.change or {}).items()}
    if cut.output is None or (found.faults and not changes):
        return plain, Found()
    weights, x = {role: slot.read() for role, slot in found.slots.items()}, cut.router.x
    actual = replace(plain, expert=replace(plain.expert, **changes))  # type: ignore[type-var]
    routed = cut.output - actual.unrouted(weights, x)
    for routing, deviation in routings(cut.choices, cut.router.width):
        for on_input in (False, True) if routing.score == "sigmoid" and not deviation else (False,):
            expected = replace(actual, routing=routing, on_input=on_input).routed(weights, x)
            times = roundest(float((expected * routed).sum() / expected.square().sum()), COARSE)
            if (error := difference(expected * times, routed)) <= COARSE:
                form = replace(plain, routing=routing, on_input=on_input, times=times)
                if deviation is None:
                    return form, Found(error=error)
                intended = replace(form, routing=Routing(routing.chosen))
                named = replace(deviation, change={"routing": routing}, nodes=cut.nodes, evidence=confirmed(error))
                return intended, Found([named], error=error)
    raise Unknown("experts that are routed in a way of its own")


def _selection_bias(cut: ExpertsCut) -> dict[str, Slot]:
    """One number for each expert that is added to the scores on their way to the choice."""
    way = ancestors(cut.choices, lambda node: node.index > cut.router.node.index and bool(node.streams))
    sums = [node for node in way if node.op == "add" and node is not cut.router.biased]
    biases: list[Node] = [p for node in sums for p in node.parents if not p.streams and p.size == cut.router.width]
    return {"router.selection": vector_slot(biases[0])} if biases else {}

"""Find each expert's weights, whether they are listed or stacked, and whether or not a token chose it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....core.formula import PerPosition
from ....core.weights import Slot
from ....tracing.graph import Node, descendants, parameters_of
from ....tracing.ops import KEEPS_VALUES
from ..flow import Flow
from ..part import Found, Unknown, home_of
from ..projection import WEIGHTED, operands_of
from ..slots import slot_of
from .experts_cut import ExpertsCut
from .hidden import hidden_between
from .read import read_hidden


@dataclass(frozen=True)
class Applied:
    """A product with the matrix of one expert, or with those of several."""

    node: Node
    source: Node
    weight: Node
    inward: int
    bias: Node | None
    biased: Node | None

    def slots(self, role: str) -> dict[str, Slot]:
        """Of the first expert that it applies."""
        weight = slot_of(self.weight).arranged(lambda index: _first(index.movedim(self.inward, -1), 2))
        bias = {f"{role}.bias": slot_of(self.bias).arranged(lambda index: _first(index, 1))} if self.bias else {}
        return {f"{role}.weight": weight} | bias


@dataclass(frozen=True)
class Family:
    """The experts' weights: slices of a stack, or the same parameter of each module in a list."""

    members: Mapping[str, object]  # of the block, by name
    count: int

    def has(self, weight: Node) -> bool:
        parameter = parameters_of(weight)[0].parameter
        assert parameter is not None
        return parameter.numel() == self.count * weight.value.shape[-2:].numel() or bool(self._listed(parameter))

    def slots(self, one: Mapping[str, Slot]) -> dict[str, Slot]:
        """Of every expert, from those of any one."""
        every = {}
        for role, slot in one.items():
            if not slot.writable or len(slot.parameters) > 1:
                raise Unknown("experts with computed weights")
            (parameter,), index = slot.parameters, slot.positions()
            listed, size = self._listed(parameter), parameter.numel() // self.count
            for number in range(self.count):
                own = Slot((listed[number],), index) if listed else Slot((parameter,), index % size + number * size)
                every[f"expert.{number}.{role}"] = own
        return every

    def _listed(self, parameter: Tensor) -> list[Tensor]:
        name = next((name for name, member in self.members.items() if member is parameter), "")
        for number in re.finditer(r"\d+", name):
            names = (f"{name[: number.start()]}{each}{name[number.end() :]}" for each in range(self.count + 1))
            found = [member for each in names if isinstance(member := self.members.get(each), Tensor)]
            if len(found) == self.count and re.search(r"[._]$", name[: number.start()]):
                return found
        return []


def read_feed_forwards(
    flow: Flow, cut: ExpertsCut, members: Mapping[str, object]
) -> tuple[PerPosition, tuple[PerPosition, ...], Found]:
    """The experts' formula, those of the shared ones, and the slots of all."""
    products = {node: each for node in cut.nodes if node is not cut.router.node and (each := _applied(flow, node))}
    feeding = {
        node: [end for end in _before(flow, each, products) if end in products] for node, each in products.items()
    }
    lasts = sorted((node for node in products if feeding[node]), key=lambda node: -node.size)
    inside = f"{home_of(cut.nodes)}.".lstrip(".")
    own_members = {name.removeprefix(inside): member for name, member in members.items() if name.startswith(inside)}
    family = Family(own_members, cut.router.width)
    expert, shared, found = None, list[PerPosition](), Found()
    for last in (products[node] for node in lasts):
        routed = family.has(last.weight)
        if routed and expert:
            continue
        form, own = _read_one([products[first] for first in feeding[last.node]], last)
        if routed:
            expert, slots = form, family.slots(own.slots)
        else:
            slots = {f"shared.{len(shared)}.{role}": slot for role, slot in own.slots.items()}
            shared.append(form)
        found += replace(own, slots=slots)
    gates = [each for node, each in products.items() if node not in lasts and node.value.shape[-1] == 1]
    if expert is None:
        raise Unknown("experts whose weights could not be told apart")
    return expert, tuple(shared), found + Found(slots=gates[0].slots("shared_gate") if gates else {})


def _before(flow: Flow, applied: Applied, products: Mapping[Node, Applied]) -> list[Node]:
    first = min(node.index for node in products)
    return flow.before([applied.source], lambda node: node.op in WEIGHTED or node.index < first)[1]


def _applied(flow: Flow, node: Node) -> Applied | None:
    operands = operands_of(node) if node.op in WEIGHTED and len(flow.inputs(node)) == 1 else None
    if not (operands and len(operands.inward) == 1 and parameters_of(operands.weight)):
        return None
    moved = descendants([node], lambda each: each is node or each.op in KEEPS_VALUES)
    sums = [child for each in moved for child in each.children if child.op == "add" and len(flow.inputs(child)) == 1]
    later = [(parent, total) for total in sums for parent in total.parents if parent not in flow.live]
    bias, biased = later[0] if later and not operands.bias else (operands.bias, None)
    return Applied(node, operands.source, operands.weight, operands.inward[0], bias, biased)


def _read_one(firsts: list[Applied], last: Applied) -> tuple[PerPosition, Found]:
    skipped = {each.biased: each.node for each in firsts if each.biased}
    hidden = hidden_between({each.node: _rows(each.node) for each in firsts}, last.source, _rows(last.source), skipped)
    if any(len(layout) != len(hidden.results) for layout in hidden.layouts):
        raise Unknown("experts whose projections work on different tokens")
    form, found = read_hidden(hidden, [each.slots("in") for each in firsts])
    return form, found + Found(slots=last.slots("out"))


def _rows(node: Node) -> Tensor:
    width = next(size for size in reversed(node.value.shape) if size != 1)
    return torch.arange(node.size).view(-1, width)


def _first(index: Tensor, rank: int) -> Tensor:
    return index.reshape(-1, *index.shape[-rank:])[0]

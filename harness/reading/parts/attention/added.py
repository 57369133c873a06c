"""Positions that are added to the inputs of queries and keys, and not of values, as in DETR."""

from dataclasses import dataclass, replace

from torch import Tensor

from ....core.causes import design
from ....core.compare import EXACT, difference
from ....core.formula import Step, Weights
from ....core.weights import Slot
from ....tracing.graph import Node, unmoved
from ..axes import canonical
from ..flow import Flow
from ..part import Deviation, Found, Part

ADDED = design("positions.on-queries-and-keys", "Positions are added to the queries and keys, and not to the values.")


@dataclass(frozen=True)
class Added(Step):
    def on_input(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        return x + weights.get(f"{name}.positions", 0.0)


def without_added_positions(flow: Flow, part: Part) -> Part:
    """The attention then reads what they were added to."""
    queries, keys, values = (_before_a_table(flow, *source) for source in part.sources)
    if not (queries and keys) or values:
        return part
    slots = {"q.positions": Slot((queries[2],)), "k.positions": Slot((keys[2],))}
    facts = {"positions": "positions added to queries and keys"}
    found = Found([Deviation(ADDED, nodes=[unmoved(part.sources[0][0])])], steps=(Added(),), slots=slots, facts=facts)
    return replace(part, sources=[queries[:2], keys[:2], part.sources[2]], found=found + part.found)


def _before_a_table(flow: Flow, source: Node, x: Tensor | None) -> tuple[Node, Tensor, Tensor] | None:
    """The earlier node, its value, and the table [position, feature]."""
    total = unmoved(source)
    if total.op != "add" or len(total.sources) != 1 or x is None:
        return None
    before = canonical(total.sources[0], flow.sizes)
    if before is None or before.shape != x.shape:
        return None
    table = x - before
    is_for_all_rows = difference(table, table[:1].expand_as(table), 1) <= EXACT
    return (total.sources[0], before, table[0].clone()) if is_for_all_rows else None

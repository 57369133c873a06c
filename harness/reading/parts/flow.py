"""The flow is the part of a trace that carries vectors computed from the inputs. A cut is one stage of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor

from ...core.case import Sizes
from ...tracing.graph import Node, Test, ancestors, descendants
from ...tracing.ops import PRODUCTS
from ...tracing.trace import Trace
from .projection import Projection, as_projection, is_weighted


@dataclass(frozen=True, eq=False)
class Cut:
    nodes: list[Node]  # in order of execution
    output: Tensor | None  # [batch, length, width]


@dataclass(frozen=True)
class Flow:
    trace: Trace
    roots: Mapping[Node, str]  # where it begins, with the stream's name
    live: dict[Node, None]  # in order of execution
    projections: dict[Node, Projection]

    @property
    def sizes(self) -> Sizes:
        return self.trace.case.sizes

    def inputs(self, node: Node) -> list[Node]:
        return [] if node in self.roots else [parent for parent in node.parents if parent in self.live]

    def before(self, nodes: Iterable[Node], stop: Test = is_weighted) -> tuple[list[Node], list[Node]]:
        """The way back from some nodes, and the nodes at which it ends: those that `stop` it, and roots."""
        ends: dict[Node, None] = {}

        def onward(node: Node) -> bool:
            if node in self.live and (node in self.roots or stop(node)):
                ends[node] = None
            return node in self.live and node not in ends

        return ancestors(nodes, onward), sorted(ends, key=lambda node: node.index)

    def after(self, nodes: Iterable[Node], stop: Test = is_weighted) -> tuple[list[Node], list[Node]]:
        """The way on from some nodes, with them, and the nodes that `stop` it."""
        starts, ends = set(nodes), dict[Node, None]()

        def onward(node: Node) -> bool:
            if node in self.live and node not in starts and stop(node):
                ends[node] = None
            return node in self.live and node not in ends

        return descendants(starts, onward), sorted(ends, key=lambda node: node.index)

    def is_product(self, node: Node) -> bool:
        """Of two computed tensors, as in attention."""
        return node.op in PRODUCTS and len(self.inputs(node)) == 2


def flow_of(trace: Trace, roots: Mapping[Node, str] | None = None) -> Flow:
    roots = roots or {node: stream for stream, node in trace.inputs.items()}
    live = dict.fromkeys(descendants(roots, lambda node: node.is_real and node.size > 0))
    weighted = (node for node in live if node not in roots and is_weighted(node))
    projections = {node: found for node in weighted if (found := as_projection(node, trace.case.sizes))}
    return Flow(trace, roots, live, projections)

"""Cut a traced pass into stages at its parameterised operations, so that each can be explained alone.

A sublayer runs from its first projections to its last. A norm runs from its first statistic to its gain and bias.
Every tensor is labelled with its origins: the inputs, stages and first projections that it was last computed from.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.case import Sizes
from ..core.compare import COARSE, difference
from ..tracing.ops import CASTS, DROPOUTS, KEEPS_VALUES
from ..tracing.trace import WEIGHS, Node, Trace, ancestors
from .projection import Projection, as_projection, canonical

PRODUCTS = {"matmul", "einsum", "baddbmm", "scaled_dot_product_attention", "multi_head_attention_forward"}
STATISTICS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm"}
WHOLE_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "normalize"}
ACTIVATIONS = {"relu", "gelu", "silu", "leaky_relu", "elu", "mish", "tanh", "sigmoid", "softmax"}


@dataclass(eq=False)
class Sublayer:
    firsts: list[Projection]
    core: list[Node]  # between the first projections and the last
    last: Projection  # without a weight where the sublayer has no output projection

    @property
    def attends(self) -> bool:
        return any(node.op in PRODUCTS for node in self.core)

    @property
    def nodes(self) -> list[Node]:
        return [*(first.node for first in self.firsts if first.weight), *self.core, self.last.node]

    @property
    def output(self) -> Tensor | None:
        return self.last.output


@dataclass(eq=False)
class Pointwise:
    """A norm, or an activation on the main path."""

    source: Node
    nodes: list[Node]
    sizes: Sizes
    is_norm: bool = True
    closed: bool = False  # once the division is done, another statistic starts another norm
    gain: Node | None = None
    bias: Node | None = None
    end: Node | None = None

    @property
    def output(self) -> Tensor | None:
        return canonical(self.end, self.sizes) if self.end else None


Cut = Sublayer | Pointwise
Origin = str | Projection | Cut


@dataclass
class Cuts:
    trace: Trace
    sizes: Sizes
    roots: Mapping[Node, str]
    stages: list[Cut] = field(default_factory=list)
    strays: list[Node] = field(default_factory=list)  # calls that use a parameter in no known way
    origins: dict[Node, frozenset[Origin]] = field(default_factory=dict)
    open: list[Projection] = field(default_factory=list)
    twins: dict[Origin, Origin] = field(default_factory=dict)  # a repeated call: the first one

    @classmethod
    def of(cls, trace: Trace, roots: Mapping[Node, str] | None = None) -> "Cuts":
        cuts = cls(trace, trace.case.sizes, roots or {node: stream for stream, node in trace.inputs.items()})
        for node in trace.nodes:
            live = [parent for parent in node.parents if parent in cuts.origins]
            if node in cuts.roots:
                cuts.origins[node] = frozenset([cuts.roots[node]])
            elif live and (node.value.is_floating_point() or node.value.is_complex()):
                cuts.origins[node] = cuts._label(node, live)
        if cuts.firsts(trace.output):
            cuts._close_bare(trace.output)
        cuts._tidy()
        return cuts

    @property
    def attentions(self) -> list[Sublayer]:
        return [stage for stage in self.stages if isinstance(stage, Sublayer) and stage.attends]

    def firsts(self, node: Node) -> list[Projection]:
        found = [origin for origin in self.origins.get(node, ()) if isinstance(origin, Projection)]
        return sorted(found, key=lambda projection: projection.node.index)

    def mix(self, node: Node, value: Tensor | None) -> dict[str | Cut, float] | None:
        """The weighted sum of inputs and stage outputs that a tensor is, if it is one."""
        origins = dict.fromkeys(self.twins.get(origin, origin) for origin in self.origins.get(node, ()))
        streams = {stream: canonical(root, self.sizes) for root, stream in self.roots.items()}
        order: list[str | Cut] = [*streams, *self.stages]
        terms = [origin for origin in order if origin in origins]
        values = [streams[term] if isinstance(term, str) else term.output for term in terms]
        columns = [
            each.flatten() for each in values if each is not None and value is not None and each.shape == value.shape
        ]
        if value is None or not columns or len(columns) != len(origins):
            return None
        matrix = torch.stack(columns, 1)
        if not bool(matrix.isfinite().all() and value.isfinite().all()):
            return None
        factors = torch.linalg.lstsq(matrix, value.reshape(-1, 1), driver="gelsd").solution[:, 0]
        factors = torch.where((factors - factors.round()).abs() < 1e-6, factors.round(), factors)
        if difference(matrix @ factors, value.flatten()) > COARSE:
            return None
        return {term: float(factor) for term, factor in zip(terms, factors, strict=True) if factor}

    def _label(self, node: Node, live: list[Node]) -> frozenset[Origin]:
        if len(live) == 1 and (projection := as_projection(node, self.sizes)):
            return frozenset([self._project(projection)])
        weights = [parent for parent in node.parents if parent.weighty]
        inside = [parent for parent in live if self.firsts(parent)]
        outside = [parent for parent in live if parent not in inside]
        if inside and outside and node.op in ("add", "sub"):  # a residual: attention had no output projection
            self._close_bare(inside[0])
            inside = []
        origins = frozenset().union(*(self.origins[parent] for parent in live))
        if inside and outside and node.op in PRODUCTS:
            bare = [Projection(node, each, x) for each in outside if (x := canonical(each, self.sizes)) is not None]
            return frozenset(bare).union(*(self.origins[parent] for parent in inside))
        if (
            len(weights) == 1
            and node.op == "add"
            and len(origins) == 1
            and self._take_bias(next(iter(origins)), live[0], weights[0])
        ):
            return origins
        if not inside and (stage := self._pointwise(node, live, weights)):
            return frozenset([stage])
        if weights and node.op != "multi_head_attention_forward":
            self.strays.append(node)
        return origins

    def _project(self, projection: Projection) -> Origin:
        if self.firsts(projection.source):
            return self._close(projection)
        for origin in self.origins[projection.source]:
            if isinstance(origin, Pointwise):
                origin.closed = True
        for earlier in self.open:
            if projection.repeats_call(earlier):
                return earlier
        self.open.append(projection)
        return projection

    def _close(self, last: Projection) -> Sublayer:
        firsts = self.firsts(last.source)
        projected = {first.node for first in firsts if first.weight}
        core = [
            node for node in ancestors([last.source], lambda node: bool(self.firsts(node))) if node not in projected
        ]
        core = [
            node
            for node in core
            if not (node.op in PRODUCTS and any(parent.weighty for parent in node.parents) and node.op not in WEIGHS)
        ]
        self.stages.append(sublayer := Sublayer(firsts, core, last))
        self.open = [projection for projection in self.open if projection not in firsts]
        return sublayer

    def _close_bare(self, node: Node) -> None:
        if (x := canonical(node, self.sizes)) is not None:
            self.origins[node] = frozenset([self._close(Projection(node, node, x))])

    def _take_bias(self, origin: Origin, parent: Node, bias: Node) -> bool:
        projection = origin.last if isinstance(origin, Sublayer) else origin
        if not isinstance(projection, Projection) or bias.value.numel() * projection.repeats != projection.width:
            return False
        while parent.op in KEEPS_VALUES - DROPOUTS:
            parent = parent.parents[0]
        if not as_projection(parent, self.sizes) or (projection.bias and parent is projection.node):
            return False
        projection.bias = bias
        return True

    def _pointwise(self, node: Node, live: list[Node], weights: list[Node]) -> Pointwise | None:
        stage = self._continued(node, live, weights)
        squared = node.op in STATISTICS and live[0].op in ("pow", "square", "mul") and len(live[0].parents) == 1
        if stage is None:
            if node.op not in STATISTICS | WHOLE_NORMS | ACTIVATIONS and not (weights and node.op == "mul"):
                return None
            source = live[0].parents[0] if squared else live[0]
            self.stages.append(stage := Pointwise(source, [], self.sizes, is_norm=node.op not in ACTIVATIONS))
        if squared and live[0] not in stage.nodes:  # a mean square begins with the square
            stage.nodes.append(live[0])
        stage.nodes.append(node)
        size = stage.source.value.numel()
        if node.op in WHOLE_NORMS | ACTIVATIONS:
            stage.closed = True
            gain, bias = node.argument(2, "weight"), node.argument(3, "bias")
            stage.gain, stage.bias = (each if each in weights else None for each in (gain, bias))
        elif weights and node.op in ("mul", "div"):
            stage.gain = weights[0]
        elif weights and node.op in ("add", "sub"):
            stage.bias = weights[0]
        elif weights:
            self.strays.append(node)
        if node.op in ("mul", "div") and len(live) == 2 and node.value.numel() == size:
            stage.closed |= any(parent.value.numel() < size for parent in live)
        if node.value.numel() == size and node.op not in STATISTICS:
            stage.end = node
        return stage

    def _continued(self, node: Node, live: list[Node], weights: list[Node]) -> Pointwise | None:
        """The norm that a call is one more step of."""
        origins = frozenset().union(*(self.origins[parent] for parent in live))
        for stage in reversed(self.stages[-3:]):
            if not (isinstance(stage, Pointwise) and stage.is_norm):
                continue
            if stage.closed:
                affine = len(weights) == 1 and node.op in ("mul", "div", "add", "sub")
                if live == [stage.end] and (node.op in CASTS or affine and self._fits(stage, node, weights[0])):
                    return stage
            elif origins <= self.origins[stage.source] | {stage} and (stage in origins or node.op in STATISTICS):
                return stage
        return None

    def _fits(self, norm: Pointwise, node: Node, weight: Node) -> bool:
        """Whether a parameter is the norm's gain or bias, rather than something that follows the norm."""
        taken = norm.gain if node.op in ("mul", "div") else norm.bias
        return weight.value.numel() in (1, *node.value.shape) and taken in (None, weight)

    def _tidy(self) -> None:
        """Drop statistics that led to no norm, and merge a norm that is called again on the same input."""
        kept: list[Cut] = []
        for stage in self.stages:
            if isinstance(stage, Pointwise):
                if stage.gain and not any(node.op in STATISTICS | WHOLE_NORMS for node in stage.nodes):
                    self.strays += stage.nodes[:1]  # a gain, and no norm after all
                    continue
                if stage.end is None:
                    continue
                for earlier in kept[-3:]:
                    if isinstance(earlier, Pointwise) and earlier.end and earlier.gain is stage.gain:
                        pairs = (earlier.source, stage.source), (earlier.end, stage.end)
                        if all(torch.equal(one.value, other.value) for one, other in pairs):
                            self.twins[stage] = earlier
            if stage not in self.twins:
                kept.append(stage)
        self.stages = kept

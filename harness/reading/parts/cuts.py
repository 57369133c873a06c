"""Cut a traced pass into stages, so that each can be explained alone, and find which sum of them a tensor is."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.compare import COARSE, difference
from ...tracing.graph import Node
from ...tracing.ops import ACTIVATIONS
from ...tracing.trace import Trace
from .adapters import with_adapters_folded
from .attention.cut import AttentionCut, find_attentions
from .attention.relative import with_relative_tables_fixed
from .attention.sums import with_score_sums_folded
from .axes import canonical
from .feedforward.cut import find_feed_forwards
from .feedforward.experts_cut import find_experts
from .flow import Cut, Flow, flow_of
from .fused import with_projections_parted
from .gains import with_gains_folded
from .modulation import with_conditions_folded
from .norm.cut import NormCut, find_norms

Origin = str | Cut  # a stream or a stage


@dataclass(frozen=True, eq=False)
class ActivationCut(Cut):
    """One on the main path."""

    source: Node


@dataclass(frozen=True)
class Cuts:
    flow: Flow
    stages: list[Cut]
    origins: dict[Node, frozenset[Origin]]  # what each node was last computed from
    strays: list[Node]  # calls that use a parameter, or multiply two tensors, in no known way

    @property
    def attentions(self) -> list[AttentionCut]:
        return [stage for stage in self.stages if isinstance(stage, AttentionCut)]

    def mix(self, node: Node, value: Tensor | None) -> dict[Origin, float] | None:
        """The weighted sum of inputs and stage outputs that a tensor is, if it is one."""
        origins = self.origins.get(node, frozenset())
        streams = {stream: root for root, stream in self.flow.roots.items()}
        order: list[Origin] = [*streams, *self.stages]
        terms = [origin for origin in order if origin in origins]
        values = [canonical(streams[term], self.flow.sizes) if isinstance(term, str) else term.output for term in terms]
        if value is None or not terms or any(each is None or each.shape != value.shape for each in values):
            return None
        matrix = torch.stack([each.flatten() for each in values if each is not None], 1)
        if not bool(matrix.isfinite().all() and value.isfinite().all()):
            return None
        factors = torch.ones(len(terms))
        if difference(matrix @ factors, value.flatten()) > 1e-13:
            factors = torch.linalg.lstsq(matrix, value.reshape(-1, 1), driver="gelsd").solution[:, 0]
            factors = torch.where((factors - factors.round()).abs() < 1e-9, factors.round(), factors)
        if difference(matrix @ factors, value.flatten()) > COARSE:
            return None
        return {term: float(factor) for term, factor in zip(terms, factors, strict=True) if factor}


def simplified(trace: Trace) -> Trace:
    """With sums that stand for one projection or one product made into that. The given trace is used up."""
    folded = with_gains_folded(with_conditions_folded(with_adapters_folded(trace)))
    return with_score_sums_folded(with_relative_tables_fixed(with_projections_parted(folded)))


def cut(trace: Trace, roots: Mapping[Node, str] | None = None) -> Cuts:
    """Each finder sees what the ones before it have left."""
    flow = flow_of(trace, roots)
    owners: dict[Node, Cut] = {}
    for find in find_attentions, find_experts, find_feed_forwards, find_norms, _find_activations:
        free = {node: None for node in flow.live if node not in owners and node not in flow.roots}
        owners |= {node: stage for stage in find(flow, free) for node in stage.nodes}
    owners = _without_repeats(owners)
    origins: dict[Node, frozenset[Origin]] = {root: frozenset([stream]) for root, stream in flow.roots.items()}
    for node in (node for node in flow.live if node not in flow.roots):
        inherited = (origins[parent] for parent in flow.inputs(node))
        origins[node] = frozenset([owners[node]]) if node in owners else frozenset[Origin]().union(*inherited)
    free = {node: None for node in flow.live if node not in owners and node not in flow.roots}
    strays = [node for node in free if flow.is_product(node) or any(parent.weighty for parent in node.parents)]
    return Cuts(flow, sorted(set(owners.values()), key=lambda stage: stage.nodes[-1].index), origins, strays)


def _find_activations(flow: Flow, free: Mapping[Node, None]) -> list[ActivationCut]:
    nodes = [node for node in free if node.op in ACTIVATIONS]
    return [ActivationCut([node], canonical(node, flow.sizes), flow.inputs(node)[0]) for node in nodes]


def _without_repeats(owners: dict[Node, Cut]) -> dict[Node, Cut]:
    """A norm that is called again on the same input is the same stage."""
    first: dict[tuple[Node, object], NormCut] = {}
    same: dict[Cut, Cut] = {}
    for norm in (stage for stage in dict.fromkeys(owners.values()) if isinstance(stage, NormCut)):
        earlier = first.setdefault((norm.source, norm.gain and norm.gain.parameter is not None and norm.gain), norm)
        if torch.equal(earlier.end.value, norm.end.value):
            same[norm] = earlier
    return {node: same.get(stage, stage) for node, stage in owners.items()}

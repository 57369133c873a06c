"""Find the norms among some nodes. A norm runs from its first statistic to its gain and bias."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace

from ....tracing.graph import Node, unmoved
from ....tracing.ops import CASTS
from ..axes import canonical
from ..flow import Cut, Flow
from ..modulation import CONDITIONED

STATISTICS = {"mean", "sum", "var", "std", "var_mean", "std_mean", "norm"}
WHOLE_NORMS = {"layer_norm", "rms_norm", "group_norm", "instance_norm", "normalize"}
SCALES, SHIFTS = ("mul", "div"), ("add", "sub")


@dataclass(frozen=True, eq=False)
class NormCut(Cut):
    source: Node
    entries: list[Node]  # the source, and the copies of it that the norm reads
    end: Node
    gain: Node | None
    bias: Node | None

    @property
    def by_length(self) -> bool:
        return any(node.op in ("norm", "normalize") for node in self.nodes)


def find_norms(flow: Flow, nodes: Iterable[Node]) -> list[NormCut]:
    free, norms = dict.fromkeys(nodes), []
    for node in list(free):
        if node in free and node.op in STATISTICS | WHOLE_NORMS and (norm := _norm_from(flow, node, free)):
            norms.append(norm)
            for each in norm.nodes:
                free.pop(each, None)
    return norms


def _norm_from(flow: Flow, first: Node, free: Container[Node]) -> NormCut | None:
    source, nodes = flow.inputs(first)[0], [first]
    if first.op in STATISTICS and _is_square(source):
        source, nodes = source.parents[0], [source, first]  # a mean square begins with the square
    end = first if first.op in WHOLE_NORMS else _standardised(flow, source, nodes, free)
    if end is None:
        return None
    given = (first.argument(2, "weight"), first.argument(3, "bias")) if first.op in WHOLE_NORMS - {"normalize"} else ()
    gain, bias = (each if isinstance(each, Node) else None for each in given or (None, None))
    for node in nodes:
        gain, bias = _affine(node, gain, bias) or (gain, bias)
    by_length = any(node.op in ("norm", "normalize") for node in nodes)
    while step := next((each for each in end.children if each in free and flow.inputs(each) == [end]), None):
        constant = by_length and step.op in SCALES and all(p.size == 1 and not p.weighty for p in step.parents[1:])
        if not ((affine := _modulated(step, gain, bias) or _affine(step, gain, bias)) or step.op in CASTS or constant):
            break
        nodes.append(end := step)
        gain, bias = affine or (gain, bias)
    if not (gain or first.op in WHOLE_NORMS or any(node.op in SCALES and len(flow.inputs(node)) > 1 for node in nodes)):
        return None  # a statistic alone, as in pooling
    entries = list({parent: None for node in nodes for parent in flow.inputs(node) if parent not in nodes})
    return NormCut(nodes, canonical(end, flow.sizes), source, entries, end, gain, bias)


def _standardised(flow: Flow, source: Node, nodes: list[Node], free: Container[Node]) -> Node | None:
    """Adds to `nodes` what is computed from the source alone, up to the division by a statistic."""
    origin, end = unmoved(source), None
    for node in flow.after([origin], lambda node: _ends_norm(flow, node, origin, free))[0]:
        inputs = flow.inputs(node)
        inside = [each for each in inputs if each in nodes]
        on_source = all(each in nodes or unmoved(each) is origin for each in inputs)
        later = node.index > nodes[-1].index and (inside or node.op in STATISTICS or _is_square(node))
        if node in nodes or not on_source or not (later or _is_early_gain(flow, node)):
            continue
        nodes.append(node)
        nodes.sort(key=lambda each: each.index)
        end = node if node.size == source.size and node.op not in STATISTICS else end
        if node is end and node.op in SCALES and any(each.size < source.size for each in inputs):
            break
    return end


def _is_square(node: Node) -> bool:
    return node.op in ("pow", "square", "mul") and len(node.parents) == 1


def _is_early_gain(flow: Flow, node: Node) -> bool:
    """As in gain * x / rms, which is evaluated from the left."""
    divided = any(each.size < node.size for child in node.children if child.op in SCALES for each in flow.inputs(child))
    return node.op == "mul" and divided and any(parent.weighty for parent in node.parents)


def _ends_norm(flow: Flow, node: Node, origin: Node, free: Container[Node]) -> bool:
    """Another stage, or a sum of two tensors of the full size, as in a residual connection."""
    joins = node.op == "add" and sum(each.size == origin.size for each in flow.inputs(node)) > 1
    return joins or (node not in free and unmoved(node) is not origin)


def _modulated(node: Node, gain: Node | None, bias: Node | None) -> tuple[Node | None, Node | None] | None:
    """A condition may scale and shift what has a gain and a bias already."""
    if (by := next((each for each in node.parents if each.op == CONDITIONED), None)) is None:
        return None

    def joined(own: Node) -> Node:
        value = own.value.flatten() * by.value if node.op == "mul" else own.value.flatten() + by.value
        return replace(by, value=value, parents=(own, by))

    if node.op == "mul":
        return joined(gain) if gain else by, bias and joined(bias)
    return gain, joined(bias) if bias else by


def _affine(node: Node, gain: Node | None, bias: Node | None) -> tuple[Node | None, Node | None] | None:
    """The gain and the bias, if this call applies one, rather than a parameter of what follows the norm."""
    weights = [parent for parent in node.parents if parent.weighty]
    per_feature = len(weights) == 1 and weights[0].size in (1, *node.value.shape)
    per_head = len(weights) == 1 and node.value.ndim > 3 and node.op in SCALES
    if (per_feature or per_head) and node.op in SCALES and gain in (None, weights[0]):
        return weights[0], bias
    if per_feature and node.op in SHIFTS and bias in (None, weights[0]):
        return gain, weights[0]
    return None

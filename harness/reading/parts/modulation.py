"""Under one condition, a norm that it modulates (adaLN) is a norm, and a gate is a gain for each feature."""

from ...core.causes import design
from ...tracing.graph import Node
from ...tracing.trace import Trace

CONDITIONED = "conditioned"  # the operation of such a weight
MODULATED = design("wiring.modulated", "A condition sets {gains, shifts or gates}, alike for all positions of its row.")


def with_conditions_folded(trace: Trace) -> Trace:
    """In place: a factor or a term that has a copy for each row becomes one vector."""
    for node in (node for node in trace.nodes if node.op in ("mul", "add") and len(node.sources) == 1):
        for operand in (each for each in node.parents if _is_by_row(each, node, trace.case.sizes.batch)):
            row = operand.value.reshape(-1, operand.value.size(-1))[0]
            vector = Node(row, node.index - 0.5, CONDITIONED, (operand,), node.place, weighty=True)
            node.swap(operand, vector)
    return trace


def _is_by_row(operand: Node, node: Node, batch: int) -> bool:
    value, width = operand.value, node.value.shape[-1:]
    if operand.streams or not (operand.is_real and operand.size and value.ndim > 1 and value.shape[-1:] == width):
        return False
    rows = value.reshape(-1, *width)
    is_uniform = bool((rows == rows[0, 0]).all())  # as a mask that hides nothing is
    return len(rows) == batch > 1 and not is_uniform and float((rows - rows[0]).abs().max()) < 1e-12

"""The head: what a model does between its last layer and its output."""

import math
from collections.abc import Iterator

import torch

from ...core.causes import Cause, design
from ...core.compare import difference
from ...tracing.graph import Node, ancestors, between, parameters_of, piece
from ...tracing.trace import Trace
from .fit import roundest
from .part import Deviation, Found
from .projection import is_weighted

RESCALED = design("head.rescaled", "The logits are {multiplied by a constant, or capped}.", at=("tanh", "mul", "div"))
HEAD_AXIS = Cause(
    "head.softmax-axis",
    "The head's softmax runs over {the positions or the batch}.",
    "It should run over the vocabulary.",
    "Take it with `dim=-1`, or return the logits.",
)
PROBABILITIES = Cause(
    "head.probabilities",
    "The model returns probabilities.",
    "`nn.CrossEntropyLoss` expects logits, and learns slowly from probabilities.",
    "Return the logits if that is the loss.",
    "note",
)


def read_head(trace: Trace, exit: Node, embeddings: list[Node]) -> Found:
    """`exit` is the last layer's result."""
    way = between([exit], [trace.output])
    found = Found(list(_softmaxes(trace, way)))
    if len(projections := list(filter(is_weighted, way))) != 1:
        return found
    (projection,) = projections
    words = {root.value.data_ptr() for node in embeddings for each in node.parents for root in parameters_of(each)}
    weights = [root for each in projection.parents if each.weighty for root in parameters_of(each)]
    facts = {"tied": "tied head"} if any(root.value.data_ptr() in words for root in weights) else {}
    before, after = _scaling(exit, projection.sources[0]), _scaling(projection, trace.output)
    if before and after:
        scale, cap = roundest(before[0] * after[0], 1e-7), after[1]
        facts |= {"logit scale": f"logits times {scale:.4g}"} if scale != 1 else {}
        facts |= {"logit cap": f"logits capped at {cap:g}"} if cap else {}
        done = [f"multiplied by {scale:.4g}"] * (scale != 1) + [f"capped at {cap}"] * bool(cap)
        found += Found([Deviation(RESCALED, " and ".join(done), None, way)] * bool(done))
    return found + Found(facts=facts)


def _scaling(start: Node, end: Node) -> tuple[float, float | None] | None:
    """The factor and the cap, if that is all that lies between."""
    way = piece([start], [end])

    def at(value: float) -> torch.Tensor:
        return way(torch.full_like(start.value, value))[0] - way(torch.zeros_like(start.value))[0]

    near, one, far = (float(at(value).flatten()[0]) for value in (1e-2, 1.0, 1e12))
    if not near or difference(at(1.0), torch.full_like(end.value, one)) > 1e-9:
        return None
    if math.isclose(far, one * 1e12, rel_tol=1e-6):
        return one, None
    factor = 100 * far * math.atanh(near / far) if 0 < near < far else 0.0
    return (factor, roundest(far, 1e-7)) if factor and math.isclose(far * math.tanh(factor / far), one) else None


def _softmaxes(trace: Trace, way: list[Node]) -> Iterator[Deviation]:
    sizes, output = trace.case.sizes, trace.output
    for node in ancestors([output], way.__contains__):
        axis = node.argument(1, "dim") if node.op in ("softmax", "log_softmax") else None
        if isinstance(axis, int) and node.size == output.size:
            over = {sizes.length: "the positions", sizes.batch: "the batch"}.get(node.value.shape[axis])
            if over and node.value.shape[axis] != output.value.shape[-1]:
                yield Deviation(
                    HEAD_AXIS, over, None, [node], f"Observed: `dim={axis}` on shape {list(node.value.shape)}."
                )
            elif node.op == "softmax":
                yield Deviation(PROBABILITIES, nodes=[node])

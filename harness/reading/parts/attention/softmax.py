"""How logits become weights: a softmax over the keys, in which a sink may take a share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ....core.causes import Cause, design
from ....core.compare import difference
from ....core.formula import Step, Weights, softmax
from ....tracing.graph import Node, parameters_of
from ..fit import confirmed, ways
from ..part import Deviation, Found, Unknown, fault
from ..slots import slot_of
from .cut import AttentionCut
from .grid import Weighing
from .mask import Hiding

FORMULA = "It should be softmax(Q K^T / sqrt(head width) + mask) V in each head."


def _finite(scores: Tensor) -> Tensor:
    return scores.masked_fill(scores.isneginf(), 0)


SINKS = design("softmax.sinks", "Each head has a learned sink, which takes a share of the softmax and has no value.")
AXIS = Cause(
    "softmax.axis",
    "The softmax runs over {another axis than the keys}.",
    "It should run over the keys, so that each query's weights sum to 1.",
    "Take the softmax over the key axis, usually `dim=-1`.",
    ways={
        "the queries": [{"normalise": partial(softmax, axis=2)}],
        "the heads": [{"normalise": partial(softmax, axis=1)}],
        "the batch": [{"normalise": partial(softmax, axis=0)}],
        "batch and heads": [{"normalise": lambda s: softmax(s.flatten(0, 1), 0).view(s.shape)}],
        "queries and keys together": [{"normalise": lambda s: softmax(s.flatten(2)).view(s.shape)}],
    },
    at=("softmax", "sum"),
)
MISSING = Cause(
    "softmax.missing",
    "There is no softmax: the values are weighed by {something else}.",
    FORMULA,
    "Take the softmax of the scores, and use its result.",
    ways={
        "the scores themselves": [{"normalise": _finite}],
        "exp(scores), never divided by their sum": [
            {"normalise": torch.exp},
            {"normalise": lambda s: (s - s.amax(-1, keepdim=True)).exp()},
        ],
        "scores divided by their sum": [{"normalise": lambda s: _finite(s) / _finite(s).sum(-1, keepdim=True)}],
        "the log of the softmax": [{"normalise": lambda s: s.log_softmax(-1)}],
        "the sigmoid of the scores": [{"normalise": torch.sigmoid}],
    },
    at=("matmul", "einsum", "last"),
)
TWICE = Cause(
    "softmax.repeated",
    "The softmax is taken twice, which flattens the weights.",
    FORMULA,
    "Take it once.",
    ways={
        "": [
            {"normalise": lambda s: softmax(softmax(s))},
            {"normalise": lambda s: softmax(softmax(s).masked_fill(s.isneginf(), -torch.inf))},
            {"normalise": lambda s: softmax(softmax(_finite(s)).masked_fill(s.isneginf(), -torch.inf))},
        ]
    },
    at=("softmax", "last"),
)
OVERFLOW = Cause(
    "softmax.overflows",
    "The softmax takes exp of the raw scores, so large scores give NaN.",
    "It should subtract each row's maximum first.",
    "Use torch.softmax.",
    at=("exp",),
    local=True,
)
CANCELLED = Cause(
    "softmax.cancels-parameter",
    "A parameter of the attention has no effect, because the softmax cancels it.",
    "A sink should be one more column of the scores, whose weight is dropped afterwards.",
    "Append it to the scores, take the softmax, cut its column off, and do not renormalise.",
    local=True,
)
WEIGHTED_SUM = Cause(
    "attention.weighted-sum",
    "The values {are not summed by their weights}.",
    "Each query should get the sum of the values, weighed by its own row of the weights.",
    "Compute weights @ V, summing over the key axis.",
    ways={"are weighed twice": [{"normalise": lambda s: softmax(s) @ softmax(s)}]},
    at=("matmul", "einsum", "last"),
)


@dataclass(frozen=True)
class Sinks(Step):
    def on_shares(self, weights: Weights, shares: Tensor, scores: Tensor) -> Tensor:
        return shares * (scores.logsumexp(-1, keepdim=True) - weights["sinks"][:, None, None]).sigmoid()


def read_softmax(cut: AttentionCut, weighing: Weighing, hiding: Hiding, extra_keys: int) -> tuple[Found, float]:
    """Also the factor on the weights. `extra_keys` counts the keys that stand for no position, and are not learned."""
    logits, nodes = torch.where(hiding.early, hiding.resting, 2 * weighing.noise()), weighing.normalising.nodes
    shares = weighing.shares_of(logits)
    rows = ~hiding.hidden.all(-1)
    counted = rows[..., None] & ~hiding.late
    if not counted.any():
        return Found(), 1.0
    masked = logits if hiding.deviation and hiding.late.any() else logits.masked_fill(hiding.late, -torch.inf)

    def error(expected: Tensor) -> float:
        return difference(expected[counted].nan_to_num(0, 0, 0), shares[counted].nan_to_num(0, 0, 0))

    in_base_two = any(node.op == "exp2" for node in nodes)
    plain = softmax(masked * math.log(2) if in_base_two else masked)
    kept = (shares * counted).sum(-1) / (plain * counted).sum(-1)
    if error(plain * (factor := float(kept[rows][0]))) < 1e-7:
        return Found(error=error(plain * factor)) + _overflow(weighing, logits), factor
    if error(plain * kept[..., None]) < 1e-9 and bool((kept[rows] < 1).all()):
        sinks = (masked.logsumexp(-1) - kept.logit()).masked_fill(~rows, torch.nan)
        if found := _sinks(cut, sinks, extra_keys):
            return found, 1.0
    for way, actual in _faulty(masked):
        if error(actual) < 1e-9:
            return Found(
                [Deviation(way.cause, way.detail, way.change, nodes or cut.core, confirmed(error(actual)))]
            ), 1.0
    raise Unknown("weights that are no softmax of the scores")


def _faulty(logits: Tensor) -> Iterator[tuple[Deviation, Tensor]]:
    square = logits.shape[2] == logits.shape[3]
    for way in ways(AXIS, MISSING, TWICE, *[WEIGHTED_SUM] * square):
        normalise: Callable[[Tensor], Tensor] = (way.change or {})["normalise"]
        yield way, normalise(logits)


def _overflow(weighing: Weighing, logits: Tensor) -> Found:
    nodes = weighing.normalising.nodes
    if not any(node.op == "exp" for node in nodes) or weighing.shares_of(logits + 1e3).isfinite().all():
        return Found()
    return fault(OVERFLOW, "", nodes, "Observed: with scores of 1000, the weights are not finite.")


def _sinks(cut: AttentionCut, sinks: Tensor, extra_keys: int) -> Found | None:
    """`sinks` [batch, head, query] is the logit of whatever takes the missing share."""
    if learned_keys(cut):
        return Found(fields={"zero_key": extra_keys > 1})
    by_head = sinks.transpose(0, 1).flatten(1).nanmedian(1).values
    if float((sinks - by_head[:, None]).nan_to_num().abs().max()) > 1e-7:
        return None
    if float(by_head.abs().max()) < 1e-7:
        return Found(fields={"zero_key": True})
    for root in {root for node in cut.core for each in node.parents if each.weighty for root in parameters_of(each)}:
        gaps, which = (by_head[:, None] - root.value.flatten()).abs().min(1)
        if root.size == len(by_head) and float(gaps.max()) < 1e-7:
            slot = slot_of(root).arranged(lambda index: index.flatten()[which])  # noqa: B023
            return Found([Deviation(SINKS)], steps=(Sinks(),), slots={"sinks": slot}, facts={"sinks": "sinks"})
    return None


def learned_keys(cut: AttentionCut) -> list[Node]:
    """torch's add_bias_kv: the key and the value that are appended."""
    joins = [node for node in cut.core if node.op == "cat" and node.within == "multi_head_attention_forward"]
    return [parameters_of(node.parents[1])[0] for node in joins]

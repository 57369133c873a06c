"""What is done to each product of a query and a key before the softmax: a scale, and perhaps a cap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....core.causes import Cause, design
from ....core.compare import COARSE, difference
from ....core.formula import Step, Weights
from ....tracing.graph import Node
from ..fit import confirmed, roundest
from ..part import Deviation, Found, Unknown
from .grid import Weighing

SCALE = Cause(
    "attention.scale",
    "Scores are {scaled by another factor than the root of the head width}.",
    "They should be divided by the root of the head width.",
    "Divide Q K^T by sqrt(width // heads), once.",
    at=("div", "mul", "last"),
    local=True,
)
OTHER_SCALE = design("attention.other-scale", "Scores are {scaled by a constant of the model's own}.", at=SCALE.at)
TEMPERATURES = design("scores.temperatures", "Each head learns a factor of its own for its scores.", at=SCALE.at)
CAPPED = design("scores.capped", "Scores are {capped or clipped}.", at=("tanh", "clamp"))


@dataclass(frozen=True)
class Cap(Step):
    limit: float
    soft: bool = True

    def on_scores(self, weights: Weights, scores: Tensor) -> Tensor:
        return self.limit * torch.tanh(scores / self.limit) if self.soft else scores.clamp(-self.limit, self.limit)


@dataclass(frozen=True)
class Temperatures(Step):
    def on_scores(self, weights: Weights, scores: Tensor) -> Tensor:
        return scores * weights["temperatures"]


def read_temperatures(weighing: Weighing) -> Tensor | None:
    """[head, 1, 1]: the factors on the products, where each head has learnt its own."""
    if not any(each.weighty for node in weighing.scoring.nodes if node.op in ("mul", "div") for each in node.parents):
        return None
    resting, products = weighing.logits_of(0.0), weighing.noise() * 1e3
    free = resting.abs() < 1e3
    moved, products = ((each * free).nan_to_num() for each in (weighing.logits_of(products) - resting, products))
    factors = (moved * products).sum((0, 2, 3), keepdim=True)[0] / products.square().sum((0, 2, 3), keepdim=True)[0]
    is_by_head = difference(factors, factors[:1].expand_as(factors)) > COARSE  # one for all may be a wrong scale
    return factors if is_by_head and difference(products * factors, moved) < 1e-9 else None


def read_scoring(weighing: Weighing) -> tuple[float | None, Cap | None]:
    """The factor on the products, which is None if every key is hidden, and the cap."""
    resting = weighing.logits_of(0.0)
    moved = weighing.logits_of(1e-2) - resting
    free = (moved != 0) & (resting.abs() < 1e3)
    if not free.any():
        return None, None
    at = tuple(free.nonzero()[resting[free].abs().argmin()].tolist())
    near, far = float(moved[at]), abs(float((weighing.logits_of(1e12) - resting)[at]))
    products = weighing.noise() * 10 ** (3 * weighing.noise(1).sigmoid())
    actual = (weighing.logits_of(products) - resting)[free]
    options: list[tuple[float, Cap | None]] = [(float((weighing.logits_of(1.0) - resting)[at]), None)]
    if abs(near) < far < 1e9:
        options += [(100 * far * math.atanh(near / far), Cap(roundest(far))), (100 * near, Cap(roundest(far), False))]
    for factor, cap in options:
        expected = products[free] * factor
        if difference(cap.on_scores({}, expected) if cap else expected, actual) < 1e-9:
            return factor, cap
    raise Unknown("scores that follow no known formula")


def describe_cap(cap: Cap | None, nodes: Sequence[Node]) -> Found:
    if cap is None:
        return Found()
    words = f"{'capped' if cap.soft else 'clipped'} at {cap.limit:g}"
    return Found([Deviation(CAPPED, words, None, nodes)], steps=(cap,), facts={"cap": f"scores {words}"})


def judge_scale(scale: float, shape: torch.Size, head: int, width: int, meant: bool, nodes: Sequence[Node]) -> Found:
    """`shape` is that of the scores, `head` the width of a head and `width` the model's.

    A scale that is `meant` is no slip, though its value may be that of one.
    """
    if math.isclose(scale, head**-0.5, rel_tol=1e-6):
        return Found(error=abs(scale * head**0.5 - 1))
    _, heads, queries, keys = shape
    slips = [
        (1.0, "not scaled"),
        (width**-0.5, f"divided by sqrt({width}), the model width, not by sqrt({head})"),
        ((heads * head) ** -0.5, f"divided by sqrt({heads * head}), the width of all heads, not by sqrt({head})"),
        (1 / head, f"divided by {head}, not by sqrt({head}): the root is missing, or the scale is applied twice"),
        (heads**-0.5, f"divided by sqrt({heads}), the number of heads, not by sqrt({head})"),
        (head**0.5, f"multiplied by sqrt({head})"),
        (1 / width, f"divided by {width}, the model width, not by sqrt({head})"),
        (keys**-0.5, f"divided by the root of the number of keys, not by sqrt({head})"),
        (queries**-0.5, f"divided by the root of the number of queries, not by sqrt({head})"),
        (-(head**-0.5), "negated"),
    ]
    slip = next((words for known, words in slips if math.isclose(scale, known, rel_tol=1e-6)), None)
    if slip and not meant:
        return Found([Deviation(SCALE, slip, {"scale": scale}, nodes, confirmed(0))])
    words = f"multiplied by {scale:.4g}, where 1 / sqrt({head}) is {head**-0.5:.4g}"
    facts = {"scale": f"scores times {scale:.4g}"}
    return Found([Deviation(OTHER_SCALE, words, None, nodes)], {"scale": roundest(scale)}, facts=facts)

"""Dropout in training mode. Its rate and its sites are conventions; these three things are wrong at any rate."""

from collections.abc import Iterator

import torch

from ..core.causes import Cause
from ..tracing.graph import Node, ancestors, descendants, piece, rerun
from ..tracing.ops import KEEPS_VALUES, PRODUCTS
from ..tracing.steady import RANDOM
from ..tracing.trace import Trace
from .behaviour import draws

DRAWS = 200
LEFT_OFF = Cause(
    "dropout.left-off",
    "After one call in eval mode, training mode no longer drops as it did.",
    "Dropout should follow the current mode.",
    "Pass `training=self.training`, and leave the rate alone.",
    local=True,
)
RESCALING = Cause(
    "dropout.rescaling",
    "In training, dropout leaves values {some other number of} times as large on average as in eval mode.",
    "The survivors should be divided by 1 - p, so that the mean is kept.",
    "Use `nn.Dropout`, which rescales.",
    local=True,
)
ON_SCORES = Cause(
    "dropout.before-softmax",
    "Dropout falls on the scores, where a zero is a score like any other.",
    "It should fall on the weights, after the softmax.",
    "Move it after the softmax.",
)
ON_EACH_SCORE = KEEPS_VALUES | {"add", "sub", "mul", "div", "masked_fill", "where", "tanh"}


def sites(trace: Trace) -> list[Node]:
    """Where it drops, through torch or by hand."""
    return trace.dropouts + draws(trace)


def skips_at_random(trace: Trace) -> bool:
    """Whether a single random number is drawn, as for dropping a whole layer."""
    return any(node.op in RANDOM and node.size == 1 for node in trace.nodes)


def on_scores(trace: Trace) -> Iterator[Node]:
    """The dropouts that lie between a product of two computed tensors and its softmax."""
    for softmax in (node for node in trace.nodes if node.op == "softmax"):
        way = _scores_of(softmax)
        for dropout in (node for node in way if node in trace.dropouts):
            before = ancestors([dropout], way.__contains__)
            if any(each.op in PRODUCTS and len(each.sources) > 1 for node in before for each in node.parents):
                yield dropout


def _scores_of(softmax: Node) -> list[Node]:
    return ancestors(softmax.parents, lambda node: node.op in ON_EACH_SCORE and node.size == softmax.size)


def kept_share(random: Node) -> float | None:
    """Of the mean of what a dropout written by hand falls on. None if the numbers serve something else, like noise."""
    dropped = next((node for node in descendants([random]) if node.streams and node.is_real), None)
    if dropped is None or dropped.op not in ("mul", "masked_fill", "where"):
        return None
    if len(next(each for each in dropped.parents if not each.streams or not each.is_real).value.unique()) > 2:
        return None
    before = dropped.sources[0]
    while before.op in ("mul", "div") and _by_one_number(before) and before.place == dropped.place:
        before = before.sources[0]
    while later := [each for each in dropped.children if each.op in ("mul", "div") and _by_one_number(each)]:
        dropped = later[0]
    way = piece([random], [dropped])
    mean = torch.stack([way(rerun(random, {}))[0] for _ in range(DRAWS)]).mean(0)
    return float((mean * before.value).sum() / before.value.square().sum())


def _by_one_number(node: Node) -> bool:
    return len(node.sources) == 1 and all(each.size == 1 for each in node.parents if not each.streams)

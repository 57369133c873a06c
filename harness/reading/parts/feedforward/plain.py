"""The feed-forward of 2017: W2 activation(W1 x + b1) + b2."""

from functools import partial

import torch

from ....core.causes import UNEXPLAINED, Cause
from ....core.compare import COARSE, difference
from ....core.formula import FeedForward
from ..fit import confirmed
from ..part import Deviation, Found, Unknown
from .activation import SAMPLES, explain_activation, name_of
from .hidden import Hidden

ACROSS = Cause(
    "feedforward.activation-mixes",
    "The feed-forward's activation is a softmax over {the batch, the positions or the hidden units}.",
    "It should act on each hidden unit alone.",
    "Use ReLU or GELU.",
    at=("softmax",),
)


def read_plain(hidden: Hidden, batch: int) -> tuple[FeedForward, Found]:
    units, x = torch.arange(hidden.width), hidden.noise()
    y = hidden(x)
    if difference(hidden.at((units, x.flatten().flip(0))).flip(0), y.flatten()) > COARSE:
        return FeedForward(), _not_pointwise(x.unflatten(0, (batch, -1)), y, hidden)
    if not (explained := explain_activation(hidden.at((units, SAMPLES)), hidden.bounds)):
        raise Unknown("an activation of its own")
    activation, found = explained
    return FeedForward(activation), found + Found(facts={} if found.faults else {"activation": name_of(activation)})


def _not_pointwise(x: torch.Tensor, y: torch.Tensor, hidden: Hidden) -> Found:
    for axis, name in enumerate(("the batch", "the positions", "the hidden units")):
        if (error := difference(x.softmax(axis).flatten(0, 1), y)) <= COARSE:
            return Found(
                [Deviation(ACROSS, name, {"activation": partial(torch.softmax, dim=axis)}, (), confirmed(error))]
            )
    if any(parent.size > 1 and not parent.streams for node in hidden.piece.nodes for parent in node.parents):
        raise Unknown("further weights inside the feed-forward")
    return Found([Deviation(UNEXPLAINED, "A feed-forward's activation differs from the formula")])

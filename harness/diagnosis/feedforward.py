"""Explain the activation between a feed-forward's two projections."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.causes import Cause
from ..core.compare import difference
from ..core.formula import FeedForward, unchanged
from .fit import Deviation, Fit, best, solve, ways

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "ReLU": F.relu,
    "GELU": F.gelu,
    "tanh GELU": partial(F.gelu, approximate="tanh"),
    "sigmoid GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": F.silu,
    "squared ReLU": lambda x: F.relu(x).square(),
    "ELU": F.elu,
    "SELU": F.selu,
    "Mish": F.mish,
    "Hardswish": F.hardswish,
    "Softplus": F.softplus,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}

NO_ACTIVATION = Cause(
    "feedforward.no-activation",
    "Nothing stands between the feed-forward's two projections, so together they are one linear map.",
    "It should be W2 activation(W1 x + b1) + b2.",
    "Apply ReLU or GELU to the hidden units, and keep the result.",
    ways={"": [{"activation": unchanged}]},
)
REPEATED = Cause(
    "feedforward.activation-repeated",
    "The feed-forward applies {} twice.",
    "It should be W2 activation(W1 x + b1) + b2.",
    "Apply the activation once.",
    ways={
        name: [{"activation": lambda x, name=name: ACTIVATIONS[name](ACTIVATIONS[name](x))}]
        for name in ("GELU", "tanh GELU", "SiLU", "tanh", "sigmoid")
    },
    at=("gelu", "silu", "tanh", "sigmoid", "last"),
)
ACROSS = Cause(
    "feedforward.activation-mixes",
    "The feed-forward's activation is a softmax over {}.",
    "It should act on each hidden unit alone.",
    "Use ReLU or GELU.",
    ways={
        name: [{"activation": partial(torch.softmax, dim=axis)}]
        for axis, name in enumerate(("the batch", "the positions", "the hidden units"))
    },
    at=("softmax",),
)
RESCALED = Cause(
    "feedforward.rescaled",
    "In eval mode the feed-forward's hidden units are multiplied by {}.",
    "They should pass unscaled; dropout rescales in training only.",
    "Remove the factor.",
    at=("mul", "div", "last"),
)


def explain_activation(before: Tensor, after: Tensor) -> Fit[FeedForward] | None:
    def fit(base: FeedForward, *deviations: Deviation) -> Fit[FeedForward]:
        return Fit(base, deviations, difference(Fit(base, deviations).form.activation(before), after))

    def rescaled(activation: Callable[[Tensor], Tensor]) -> Fit[FeedForward]:
        factor = float(after.norm() / activation(before).norm())
        change = {"activation": lambda x: activation(x) * factor}
        return fit(FeedForward(activation), Deviation(RESCALED, f"{factor:.4g}", change))

    if found := best(fit(FeedForward(activation)) for activation in ACTIVATIONS.values()):
        return found
    if found := best(fit(FeedForward(), deviation) for deviation in ways(NO_ACTIVATION, REPEATED, ACROSS)):
        return found
    slope, _ = solve(lambda slope: difference(F.leaky_relu(before, slope), after), (0.0, 0.01, 0.1, 0.2, 0.4, 0.8))
    leaky = fit(FeedForward(partial(F.leaky_relu, negative_slope=slope)))
    return best([leaky, *map(rescaled, ACTIVATIONS.values())])


def is_pointwise(before: Tensor, after: Tensor) -> bool:
    """Whether each output is a smooth function of its own input: nearly equal inputs give nearly equal outputs."""
    order = before.flatten().argsort()
    return bool(after.flatten()[order].diff().abs().median() < 0.02 * after.std())


def activation_name(activation: Callable[[Tensor], Tensor]) -> str:
    return next((name for name, known in ACTIVATIONS.items() if known is activation), "leaky ReLU")

"""The designs of a norm, and the ways in which one goes wrong."""

import torch

from ....core.causes import Cause, design
from ....core.formula import unchanged

SHOULD = "It should be (x - mean) / sqrt(variance + eps) * gain + bias, over the features of each position."

SAMPLE_VARIANCE = Cause(
    "norm.sample-variance",
    "The norm uses the sample standard deviation, which divides by width - 1.",
    "It should use the population variance, which divides by the width.",
    "Pass `correction=0` to `var` or `std`, or use nn.LayerNorm.",
    ways={"": [{"correction": 1}]},
    at=("std", "var", "var_mean", "std_mean"),
    local=True,
)
EPS_OUTSIDE = Cause(
    "norm.eps-outside-root",
    "The norm divides by {the standard deviation with eps outside the root}.",
    "It should divide by sqrt(variance + eps).",
    "Add eps to the variance, then take the root, or use nn.LayerNorm.",
    ways={
        "std + eps": [{"spread": lambda variance, eps: variance.sqrt() + eps}],
        "max(std, eps)": [{"spread": lambda variance, eps: variance.sqrt().clamp(min=eps)}],
    },
    at=("add", "clamp"),
    local=True,
)
DIVISOR = Cause(
    "norm.divisor",
    "The norm {divides by something other than the standard deviation}.",
    "It should divide by sqrt(variance + eps).",
    "Take the square root once and divide by it, or use nn.LayerNorm.",
    ways={
        "divides by the variance, without its root": [{"spread": lambda variance, eps: variance + eps}],
        "does not divide at all": [{"spread": lambda variance, eps: torch.ones_like(variance)}],
        "multiplies by the standard deviation": [{"spread": lambda variance, eps: (variance + eps).rsqrt()}],
        "takes the root twice": [
            {"spread": lambda variance, eps: (variance.sqrt() + eps).sqrt()},
            {"spread": lambda variance, eps: (variance + eps) ** 0.25},
        ],
        "sums the squares instead of averaging them": [{"summed": True}],
    },
    at=("div", "rsqrt"),
    local=True,
)
MEAN = Cause(
    "norm.mean",
    "The norm {does not centre its input rightly}.",
    SHOULD,
    "Subtract the mean once, and take the variance of what is left.",
    ways={
        "never subtracts the mean, though it takes the variance around it": [{"centre": unchanged}],
        "takes the mean square for the variance": [{"about_mean": False}],
        "adds the mean": [{"centre": torch.add}],
        "subtracts the mean twice": [{"centre": lambda x, mean: x - 2 * mean}],
    },
    at=("mean",),
    local=True,
)
AXIS = Cause(
    "norm.axis",
    "The norm takes its statistics over {another axis than the features}.",
    "It should take them over the features of each position.",
    "Reduce over the last axis only.",
    ways={
        "the positions": [{"axes": (1,)}],
        "the batch": [{"axes": (0,)}],
        "positions and features together": [{"axes": (1, 2)}],
        "batch and features together": [{"axes": (0, 2)}],
        "batch and positions together": [{"axes": (0, 1)}],
        "the whole tensor": [{"axes": (0, 1, 2)}],
    },
    at=("mean", "layer_norm", "group_norm"),
)
AFFINE = Cause(
    "norm.affine",
    "The norm {misapplies its gain or bias}.",
    SHOULD,
    "Multiply by the gain once, then add the bias once.",
    ways={
        "adds its bias before it multiplies by its gain": [{"affine": lambda x, gain, bias: (x + bias) * gain}],
        "applies its gain twice": [{"affine": lambda x, gain, bias: x * gain * gain + bias}],
        "adds its bias twice": [{"affine": lambda x, gain, bias: x * gain + 2 * bias}],
        "applies its gain and bias twice": [{"affine": lambda x, gain, bias: (x * gain + bias) * gain + bias}],
        "subtracts its bias": [{"affine": lambda x, gain, bias: x * gain - bias}],
        "divides by its gain": [{"affine": lambda x, gain, bias: x / gain + bias}],
    },
    at=("mul", "last"),
    local=True,
)
RMS = design(
    "norm.rms",
    "The norm is RMSNorm: it divides by the root mean square and subtracts no mean.",
    ways={"": [{"centre": unchanged, "about_mean": False}]},
)
BY_LENGTH = design("norm.by-length", "The norm scales each vector to {a fixed length}.")
LARGE_EPS = Cause(
    "norm.eps-too-large",
    "The norm's eps is {as large as the variance of an ordinary input}, so it hardly normalises.",
    "eps should only keep the division away from zero, as 1e-5 does.",
    "Look for a lost minus sign, or for another argument that landed in eps.",
    at=("layer_norm", "rms_norm", "add"),
    local=True,
)
NO_EPS = Cause(
    "norm.no-eps",
    "The norm adds nothing to the variance, so a constant row gives NaN.",
    "It should divide by sqrt(variance + eps).",
    "Add an eps such as 1e-5 under the root.",
    at=("sqrt", "rsqrt", "std"),
    local=True,
)
ONE_GAIN = design("norm.scalar-gain", "The norm has one gain or bias for all features.")

"""Explain a norm. Its traced steps are replayed on rows of every size, because eps shows only on small ones."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..core.causes import Cause
from ..core.compare import difference
from ..core.formula import Norm, unchanged
from ..parts.cuts import Pointwise
from ..parts.projection import canonical
from ..tracing.trace import replay
from .fit import Deviation, Fit, best, changed, solve, together, ways

SHOULD = "It should be (x - mean) / sqrt(variance + eps) * gain + bias, over the features of each position."

SAMPLE_VARIANCE = Cause(
    "norm.sample-variance",
    "The norm uses the sample standard deviation, which divides by width - 1.",
    "It should use the population variance, which divides by the width.",
    "Pass `correction=0` to `var` or `std`, or use nn.LayerNorm.",
    ways={"": [{"correction": 1}]},
    at=("std", "var", "var_mean", "std_mean"),
)
EPS_OUTSIDE = Cause(
    "norm.eps-outside-root",
    "The norm divides by {}.",
    "It should divide by sqrt(variance + eps).",
    "Add eps to the variance, then take the root, or use nn.LayerNorm.",
    ways={
        "std + eps": [{"spread": lambda variance, eps: variance.sqrt() + eps}],
        "max(std, eps)": [{"spread": lambda variance, eps: variance.sqrt().clamp(min=eps)}],
    },
    at=("add", "clamp"),
)
DIVISOR = Cause(
    "norm.divisor",
    "The norm {}.",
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
)
MEAN = Cause(
    "norm.mean",
    "The norm {}.",
    SHOULD,
    "Subtract the mean once, and take the variance of what is left.",
    ways={
        "never subtracts the mean, though it takes the variance around it": [{"centre": unchanged}],
        "takes the mean square for the variance": [{"about_mean": False}],
        "adds the mean": [{"centre": torch.add}],
        "subtracts the mean twice": [{"centre": lambda x, mean: x - 2 * mean}],
    },
    at=("mean",),
)
AXIS = Cause(
    "norm.axis",
    "The norm takes its statistics over {}.",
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
    "The norm {}.",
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
)
RMS = Cause(
    "norm.rms",
    "The norm is RMSNorm: it divides by the root mean square and subtracts no mean.",
    "torch.nn's layers use LayerNorm, so the module is compared with the formula instead.",
    "Nothing to change.",
    "variant",
    ways={"": [{"centre": unchanged, "about_mean": False}]},
)
NO_EPS = Cause(
    "norm.no-eps",
    "The norm adds nothing to the variance, so a constant row gives NaN.",
    "It should divide by sqrt(variance + eps).",
    "Add an eps such as 1e-5 under the root.",
    at=("sqrt", "rsqrt", "std"),
)
ONE_GAIN = Cause(
    "norm.scalar-gain",
    "The norm has one gain or bias for all features.",
    "torch.nn's has one for each feature, so the module is compared with the formula instead.",
    "Nothing to change.",
    "variant",
)
DEVIATIONS = ways(RMS, SAMPLE_VARIANCE, EPS_OUTSIDE, DIVISOR, MEAN, AXIS, AFFINE)
USUAL_EPS = (1e-5, 1e-6, 1e-12, 1e-8, 1e-7, 1e-9, 0.0)
ANY_EPS = tuple(10.0**power for power in range(-16, 7))


class NormProbe:
    def __init__(self, cut: Pointwise, seed: int) -> None:
        assert cut.end
        generator = torch.Generator().manual_seed(seed)
        raw = torch.randn(cut.source.value.shape, generator=generator) + 0.5
        position = canonical(replace(cut.source, value=torch.arange(raw.numel()).view(raw.shape)), cut.sizes)
        assert position is not None
        rows = position.shape[:2]
        sizes = torch.logspace(-3.5, 0.5, rows.numel())[torch.randperm(rows.numel(), generator=generator)]
        self.x = raw.flatten()[position] * sizes.view(*rows, 1)
        raw.view(-1)[position] = self.x
        entries = {p for node in cut.nodes for p in node.parents if p.streams and p not in cut.nodes}
        given = {entry: raw.view(entry.value.shape) for entry in entries if entry.value.numel() == raw.numel()}
        self.y = canonical(replace(cut.end, value=replay(cut.end, given)), cut.sizes)
        named = {"weight": cut.gain, "bias": cut.bias}
        self.weights = {name: node.value.squeeze() for name, node in named.items() if node}

    def error(self, form: Norm) -> float:
        if self.y is None or any(w.ndim and w.shape != self.x.shape[-w.ndim :] for w in self.weights.values()):
            return torch.inf
        return difference(form(self.weights, self.x), self.y)

    def picture(self, form: Norm) -> tuple[Tensor, Tensor] | None:
        return (
            (form(self.weights, self.x)[0], self.y[0]) if self.y is not None and self.error(form) < torch.inf else None
        )

    def explain(self, earlier: list[Fit[Norm]], search: bool) -> Fit[Norm] | None:
        known = (replace(fit, error=self.error(fit.form)) for fit in earlier)
        return best(itertools.chain(known, self._fits() if search else ()))

    def _fits(self) -> Iterator[Fit[Norm]]:
        def fit(eps: float, deviations: tuple[Deviation, ...]) -> Fit[Norm]:
            return Fit(Norm(eps), deviations, self.error(changed(Norm(eps), deviations)))

        usual = tuple(ways(SAMPLE_VARIANCE, EPS_OUTSIDE)[:2])  # this pair has been copied far and wide
        likely = [(), *together(DEVIATIONS, 1), usual]
        yield from (fit(eps, deviations) for deviations in likely for eps in USUAL_EPS)
        for deviations in likely:
            yield fit(solve(lambda eps: fit(eps, deviations).error, ANY_EPS)[0], deviations)  # noqa: B023
        rare = [*together(DEVIATIONS, 2), *((*usual, each) for each in ways(MEAN, AXIS, AFFINE))]
        yield from (fit(eps, deviations) for deviations in rare for eps in USUAL_EPS[:3])

"""Why a gradient is wrong: a value is cut off, or a hand-written backward does not match its forward."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ..core.causes import Cause, Finding
from ..core.compare import difference
from ..core.gradients import gradients_of
from ..tracing.graph import Applied, ancestors, replay
from ..tracing.ops import REFUSALS, Widen, defined_at, leaves, mapped
from ..tracing.trace import Trace

STEP = 1e-8  # small enough that no ReLU changes side
DETACHED = Cause(
    "gradient.detached",
    "A value that the output depends on is cut off from the backward pass.",
    "Gradients should flow along every path.",
    "Remove the `.detach()`, `.data` or `no_grad`.",
    local=True,
)
WRONG_BACKWARD = Cause(
    "gradient.wrong-backward",
    "The hand-written backward of {an `autograd.Function`} is not the slope of its forward.",
    "It should give the true gradient of every input, and of every weight that the forward uses.",
    "Mend it until `torch.autograd.gradcheck` passes. If it is an estimator on purpose, pass this id to `allow`.",
    local=True,
)


def detached(trace: Trace, frozen: Sequence[Tensor]) -> Iterator[Finding]:
    """A cut does no harm where the value is immaterial, like the maximum that steadies a softmax."""
    generator = torch.Generator().manual_seed(0)
    for node in ancestors([trace.output]):
        if node.tracked or node.applied or not node.value.is_floating_point():
            continue
        if not any(parent.tracked for parent in node.parents):
            continue
        held = [each.parameter for each in ancestors([node]) if each.parameter is not None]
        if node.streams or set(map(id, held)) - set(map(id, frozen)):
            nudged = node.value + 1e-3 * torch.randn(node.value.shape, generator=generator)
            if difference(replay(trace.output, {node: nudged}), trace.output.value) > 1e-9:
                yield DETACHED.seen("", "Observed: changing it moves the output, yet it has no gradient.", [node.place])
                return


def wrong_backward(trace: Trace) -> Iterator[Finding]:
    """Each function is tried alone, so that a right one is not blamed for its neighbour."""
    weights: dict[Applied, dict[Tensor, None]] = {}
    for node in ancestors([trace.output]):
        if node.applied:
            read = (each.parameter for each in node.parents if each.parameter is not None and each.tracked)
            weights.setdefault(node.applied, {}).update(dict.fromkeys(read))
    for applied, own in weights.items():
        try:
            with Widen():
                slope, claimed, allowed = _slopes(applied, [*own])
        except REFUSALS:
            continue
        if abs(slope - claimed) > allowed:
            evidence = f"Observed: along a random direction the slope is {slope:.4g}, and it gives {claimed:.4g}."
            place = defined_at(applied.function.backward)
            yield WRONG_BACKWARD.seen(f"`{applied.function.__name__}`", evidence, [place])


def _slopes(applied: Applied, weights: list[Tensor]) -> tuple[float, float, float]:
    """By a finite difference, by the function's backward, and the gap that rounding may leave between them."""
    generator = torch.Generator().manual_seed(0)
    inputs = {
        x: x.detach().clone().requires_grad_()
        for x in leaves(applied.args)
        if x.requires_grad and not isinstance(x, nn.Parameter)
    }
    varied = [*inputs.values(), *weights]

    def run() -> Tensor:
        args = mapped(applied.args, Tensor, lambda x: inputs[x].clone() if x in inputs else x)
        results = leaves(applied.function.apply(*args))
        return torch.cat([each.flatten() for each in results if each.requires_grad])

    def run_moved(by: float) -> Tensor:
        before = [x.data for x in varied]
        try:
            for x, direction in zip(varied, directions, strict=True):
                x.data = x.data + by * direction
            return run().detach()
        finally:
            for x, data in zip(varied, before, strict=True):
                x.data = data

    output = run()
    upstream, *directions = (torch.randn(x.shape, generator=generator) for x in (output, *varied))
    gradients = gradients_of(output, varied, upstream)
    terms = [(g * d).flatten() for g, d in zip(gradients, directions, strict=True) if g is not None]
    claimed = torch.cat([torch.zeros(1), *terms])
    slope = ((run_moved(STEP) - run_moved(-STEP)) * upstream).sum() / (2 * STEP)
    allowed = 1e-3 * claimed.norm() + 1e-5 * (output.detach() * upstream).norm()
    return float(slope), float(claimed.sum()), float(allowed)

"""Dropout in training mode. Its rate and its sites are conventions; these three things are wrong at any rate."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..calling.hints import submodules
from ..core.case import Case
from ..core.causes import Cause, Finding
from ..core.compare import EXACT, difference
from ..parts.cuts import Cuts, Sublayer
from ..tracing.borrow import Borrowed
from ..tracing.ops import mapped
from ..tracing.trace import Node, Trace, ancestors, replay
from ..wiring.ends import is_product
from .behaviour import Call, draws

DRAWS = 200
LEFT_OFF = Cause(
    "dropout.left-off",
    "After one call in eval mode, training mode no longer drops as it did.",
    "Dropout should follow the current mode.",
    "Pass `training=self.training`, and leave the rate alone.",
)
RESCALING = Cause(
    "dropout.rescaling",
    "In training, dropout leaves values {} times as large on average as in eval mode.",
    "The survivors should be divided by 1 - p, so that the mean is kept.",
    "Use `nn.Dropout`, which rescales.",
)
ON_SCORES = Cause(
    "dropout.before-softmax",
    "Dropout falls on the scores, where a zero is a score like any other.",
    "It should fall on the weights, after the softmax.",
    "Move it after the softmax.",
)


def trace_in_training(borrowed: Borrowed, call: Call, case: Case, fresh: bool = True) -> Trace:
    with _training(borrowed, fresh):
        return Trace(borrowed, call, case, fresh=False)


@contextmanager
def _training(borrowed: Borrowed, fresh: bool) -> Iterator[None]:
    if fresh:
        borrowed.reset()
    for module in submodules(borrowed.module):
        module.train()
    try:
        yield
    finally:
        borrowed.reset()


def dropout_faults(borrowed: Borrowed, call: Call, case: Case) -> Iterator[Finding]:
    training, evaluating = trace_in_training(borrowed, call, case), Trace(borrowed, call, case)
    later = trace_in_training(borrowed, call, case, fresh=False)
    sites = [[node.place for node in trace.dropouts + draws(trace)] for trace in (training, later)]
    if len(sites[1]) < len(sites[0]):
        evidence = f"Observed: {len(sites[0])} dropouts act before such a call and {len(sites[1])} after it."
        yield LEFT_OFF.seen("", evidence, [place for place in sites[0] if place not in sites[1]][:1])
    sublayers = [
        [cut for cut in Cuts.of(trace).stages if isinstance(cut, Sublayer)] for trace in (training, evaluating)
    ]
    for cut in (cut for cut in sublayers[0] if cut.attends):
        scored = next(filter(is_product, cut.core), cut.core[0])
        for softmax in (node for node in cut.core if node.op == "softmax"):
            before = [node for node in ancestors([softmax], cut.core.__contains__) if node.index > scored.index]
            if dropped := [node for node in before if node in training.dropouts]:
                yield ON_SCORES.seen("", "Observed in training mode: the softmax reads its result.", [dropped[0].place])
    pairs = [(one.last.source, other.last.source) for one, other in zip(*sublayers, strict=False)]
    if not draws(evaluating):
        yield from _rescaling(pairs or [(training.output, evaluating.output)], draws(training))


def _rescaling(pairs: list[tuple[Node, Node]], random: list[Node]) -> Iterator[Finding]:
    """Only the first sublayer that differs can be judged: later ones get other inputs."""
    first = next(((a, b.value) for a, b in pairs if difference(a.value, b.value) > EXACT), None)
    if first is None or first[0].value.shape != first[1].shape:
        return
    node, expected = first
    random = [each for each in random if each in ancestors([node])]
    if len(random) > 1:
        return
    samples = torch.stack(
        [replay(node, {random[0]: _again(random[0])}) for _ in range(DRAWS)] if random else [node.value] * 2
    )
    mean, noise = samples.mean(0), float((samples.var(0).sum() / len(samples)).sqrt())
    factor = float((mean * expected).sum() / expected.square().sum())
    if abs(factor - 1) > 0.03 and float((mean - factor * expected).norm()) <= 1.5 * noise + 1e-6 * float(mean.norm()):
        evidence = "Observed: a sublayer's mean result in training mode is that multiple of its result in eval mode."
        yield RESCALING.seen(f"{factor:.2f}", evidence, [(random[0] if random else node).place])


def _again(node: Node) -> Tensor:
    assert node.function
    args, kwargs = mapped((node.args, node.kwargs), Node, lambda each: each.value.clone())
    return torch.as_tensor(node.function(*args, **kwargs))

"""Dropout in training mode. Its rate and its sites are conventions; these three things are wrong at any rate."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..calling.hints import submodules
from ..core.case import Case
from ..core.causes import Cause, Finding
from ..core.compare import EXACT, difference
from ..parts.attention.cut import AttentionCut
from ..parts.cuts import cut
from ..parts.feedforward.cut import FeedForwardCut
from ..tracing.borrow import Borrowed
from ..tracing.graph import Node, ancestors, between, replay, rerun
from ..tracing.ops import Widen
from ..tracing.steady import RANDOM
from ..tracing.trace import Call, Trace, traced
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


@contextmanager
def training(borrowed: Borrowed, fresh: bool = True) -> Iterator[None]:
    if fresh:
        borrowed.reset()
    try:
        for module in submodules(borrowed.module):
            module.train()
        yield
    finally:
        borrowed.reset()


def dropout_faults(borrowed: Borrowed, call: Call, evaluating: Trace) -> Iterator[Finding]:
    """`evaluating` is a pass of that call in eval mode."""
    with training(borrowed):
        trained = traced(borrowed, call, evaluating.case, fresh=False)
    sites = trained.dropouts + draws(trained)
    if sites:
        yield from _left_off(borrowed, call, evaluating.case, sites)
    if not sites and difference(trained.output.value, evaluating.output.value) <= EXACT:
        return
    cuts = cut(trained)
    for site in (site for attention in cuts.attentions for site in attention.sites):
        softmaxes = [node for node in between([site.score], [site.shares]) if node.op == "softmax"]
        if dropped := [node for node in between([site.score], softmaxes) if node in trained.dropouts]:
            yield ON_SCORES.seen("", "Observed in training mode: the softmax reads its result.", [dropped[0].place])
    if not draws(evaluating) and (draws(trained) or not sites):
        pairs = list(zip(_inner(trained), _inner(evaluating), strict=False))
        yield from _rescaling(pairs or [(trained.output, evaluating.output)], draws(trained))


def _left_off(borrowed: Borrowed, call: Call, case: Case, sites: list[Node]) -> Iterator[Finding]:
    borrowed.reset()
    with Widen(), torch.no_grad():
        call(case)
    with training(borrowed, fresh=False):
        later = traced(borrowed, call, case, fresh=False)
    places = [node.place for node in later.dropouts + draws(later)]
    if len(places) < len(sites) and not _skips_at_random(later):
        evidence = f"Observed: {len(sites)} dropouts act before such a call and {len(places)} after it."
        yield LEFT_OFF.seen("", evidence, [node.place for node in sites if node.place not in places][:1])


def _skips_at_random(trace: Trace) -> bool:
    """Whether a single random number is drawn, as for dropping a whole layer."""
    return any(node.op in RANDOM and node.size == 1 for node in trace.nodes)


def _inner(trace: Trace) -> list[Node]:
    """The input of each sublayer's last projection."""
    return [
        each.last.source for each in cut(trace).stages if isinstance(each, AttentionCut | FeedForwardCut) and each.last
    ]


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
        [replay(node, {random[0]: rerun(random[0], {})}) for _ in range(DRAWS)] if random else [node.value] * 2
    )
    mean, noise = samples.mean(0), float((samples.var(0).sum() / len(samples)).sqrt())
    factor = float((mean * expected).sum() / expected.square().sum())
    if abs(factor - 1) > 0.03 and float((mean - factor * expected).norm()) <= 1.5 * noise + 1e-6 * float(mean.norm()):
        evidence = "Observed: a sublayer's mean result in training mode is that multiple of its result in eval mode."
        yield RESCALING.seen(f"{factor:.2f}", evidence, [(random[0] if random else node).place])

"""Dropout in training mode. Its rate and its sites are conventions; these three things are wrong at any rate."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..calling.hints import submodules
from ..core.case import Case
from ..core.causes import Cause, Finding
from ..laws.behaviour import draws
from ..tracing.borrow import Borrowed
from ..tracing.graph import Node, between, descendants, piece, rerun
from ..tracing.ops import REFUSALS, Widen
from ..tracing.steady import RANDOM
from ..tracing.trace import Call, Trace, traced
from .parts.cuts import cut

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
    try:
        with training(borrowed):
            trained = traced(borrowed, call, evaluating.case, fresh=False)
    except REFUSALS:
        return  # the probe of training mode says so
    sites = trained.dropouts + draws(trained)
    if sites:
        yield from _left_off(borrowed, call, evaluating.case, sites)
    for site in (site for attention in cut(trained).attentions for site in attention.sites) if sites else ():
        softmaxes = [node for node in between([site.score], [site.shares]) if node.op == "softmax"]
        if dropped := [node for node in between([site.score], softmaxes) if node in trained.dropouts]:
            yield ON_SCORES.seen("", "Observed in training mode: the softmax reads its result.", [dropped[0].place])
    for random in {node.place: node for node in draws(trained)}.values() if not draws(evaluating) else ():
        yield from _rescaling(random)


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


def _rescaling(random: Node) -> Iterator[Finding]:
    """Dropout that is written by hand must keep the mean of what it falls on."""
    dropped = next((node for node in descendants([random]) if node.streams and node.is_real), None)
    if dropped is None or dropped.op not in ("mul", "masked_fill", "where"):
        return
    before = dropped.sources[0]
    while before.op in ("mul", "div") and _by_one_number(before) and before.place == dropped.place:
        before = before.sources[0]
    while later := [each for each in dropped.children if each.op in ("mul", "div") and _by_one_number(each)]:
        dropped = later[0]
    way = piece([random], [dropped])
    mean = torch.stack([way(rerun(random, {}))[0] for _ in range(DRAWS)]).mean(0)
    factor = float((mean * before.value).sum() / before.value.square().sum())
    if abs(factor - 1) > 0.03 + 3 / (DRAWS * random.size) ** 0.5:
        yield RESCALING.seen(f"{factor:.2f}", f"Observed over {DRAWS} draws in training mode.", [random.place])


def _by_one_number(node: Node) -> bool:
    return len(node.sources) == 1 and all(each.size == 1 for each in node.parents if not each.streams)

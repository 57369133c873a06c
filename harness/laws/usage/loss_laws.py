"""A loss that is right on a few labels must also be right on many, under its mask, and in its gradient."""

import torch
from torch import Tensor

from ...calling.names import LOSS_MASK
from ...core.clause import NotRun
from ...core.gradients import gradients_of
from ...core.usage import Trial
from ...tracing.ops import Widen
from .generation import log_probabilities
from .loss import Loss
from .loss_causes import CHUNKS, CONSTANT, DETACHED, MASK_IGNORED
from .loss_trials import Reading, sample, terms_of
from .passes import NotOffered, by_position, same

TOKENS, LENGTH = 1100, 139  # past a chunk of 1,024 tokens or of 128 positions, and no multiple of either
MOST_LOGITS = 20_000_000


def many_labels(loss: Loss, reading: Reading) -> Trial:
    passes, words = loss.passes, reading.scores.shape[-1]
    if not (loss.argument and reading.is_plain and abs(reading.slope - 1) < 1e-6):
        raise NotOffered("it is no plain mean over labels that it is given")
    if passes.batch == 1 or TOKENS * words > MOST_LOGITS or not passes.affords(TOKENS):
        raise NotRun("the module is too large, or takes one row")
    lengths = min(passes.context or LENGTH, LENGTH), passes.whole.sizes.length
    length = next(length for length in lengths if passes.runs(passes.case(length)))
    case, other = (passes.case(length, seed, (TOKENS // length + 1) | 1) for seed in (0, 1))
    labels = other.x % words
    actual, expected = loss(case, labels), terms_of(log_probabilities(passes.full(case)), labels, reading.shift).mean()
    if not same(actual, expected) and not same(actual, loss(case, labels)):
        raise NotRun("on so long an input, two calls differ anyway")
    evidence = f"Observed on {list(case.x.shape)} labels: it is {actual:.5f}, and their mean is {expected:.5f}."
    return Trial(actual, expected, None if same(actual, expected) else loss.fault(CHUNKS, evidence))


def masked(loss: Loss, reading: Reading) -> Trial:
    name = next(filter(LOSS_MASK, loss.convention.parameters), None)
    if not (name and loss.argument):
        raise NotOffered("it takes no mask for its loss")
    case, (labels, others, _) = sample(loss, reading.scores.shape[-1])
    place = torch.arange(case.sizes.length).expand_as(labels)
    changed = torch.where(place == 1, others, labels)  # inside the masked stretch, whether or not the mask is shifted
    one, other = (loss(case, each, {name: (place > 2).long()}) for each in (labels, changed))
    evidence = f"Observed: other labels where it is 0 move the loss from {one:.4f} to {other:.4f}."
    fault = None if same(other, one) else loss.fault(MASK_IGNORED, evidence, f"`{name}`")
    return Trial(other, one, fault, passed=(name,))


def gradient(loss: Loss, reading: Reading) -> Trial:
    """That of the cross-entropy of its own logits. A further term must add to it."""
    passes = loss.passes
    case, (labels, *_) = sample(loss, reading.scores.shape[-1])
    actual = _gradient(loss, loss(case, labels, gradients=True))
    passes.borrowed.reset()
    with Widen():
        scores = log_probabilities(by_position(passes.whole(case), case))
    expected = _gradient(loss, reading.slope * terms_of(scores, labels, reading.shift).mean())
    if reading.is_plain:
        gap = float((actual - expected).norm() / expected.norm())
        evidence = f"Observed: it is off by {gap:.2g} of the cross-entropy's own gradient."
        return Trial(actual, expected, None if same(actual, expected) else loss.fault(DETACHED, evidence))
    adds = (actual - expected).norm() > 1e-9 * expected.norm()
    evidence = f"Observed: it adds {reading.intercept:.4g} to the cross-entropy, and nothing to any gradient."
    return Trial(adds.double(), torch.tensor(1.0), None if adds else loss.fault(CONSTANT, evidence))


def _gradient(loss: Loss, value: Tensor) -> Tensor:
    weights = loss.passes.borrowed.parameters
    with Widen():
        found = gradients_of(value, weights, torch.ones_like(value)) if value.requires_grad else [None] * len(weights)
    parts = (torch.zeros_like(weight) if each is None else each for weight, each in zip(weights, found, strict=True))
    return torch.cat([each.to_dense().flatten() for each in parts])

"""Find the formula that a loss follows: which logits meet which labels, and the slips that are known."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...calling.hints import Hints
from ...core.case import Case
from ...core.causes import Cause, Finding
from ...core.clause import NotRun
from ...tracing.ops import REFUSALS
from .generation import log_probabilities
from .loss import Loss
from .loss_causes import COUNT, NO_LOG_SOFTMAX, PROBABILITIES, SCRAMBLED, SHIFT
from .loss_pairing import commonest_shift, is_aligned, pairs_of
from .passes import same

DRAWS = 3
Slip = tuple[Cause, str]  # with its detail


@dataclass(frozen=True)
class Reading:
    """loss = slope * mean(-scores[t, label at t + shift]) + intercept"""

    scores: Tensor  # [batch, length, word]
    shift: int
    slope: float = 1.0
    intercept: float = 0.0

    @property
    def scored(self) -> int:
        return len(self.scores) * (self.scores.shape[1] - abs(self.shift))

    @property
    def is_smoothed(self) -> bool:
        """As torch smooths, or not at all."""
        uniform = -float(paired(self.scores, self.scores, self.shift)[0].mean())
        return self.slope <= 1 + 1e-6 and abs(self.intercept - (1 - self.slope) * uniform) < 1e-6

    @property
    def is_plain(self) -> bool:
        return abs(self.intercept) < 1e-6 * max(self.slope, 1)

    def __str__(self) -> str:
        unshifted = "for next-token training the caller must shift the labels"
        parts = ["the labels are shifted inside" if self.shift else unshifted]
        if self.is_plain and abs(self.slope - 1) > 1e-6:
            parts.append("summed" if abs(self.slope - self.scored) < 1e-4 else f"times {self.slope:.3g}")
        elif not self.is_plain:
            parts.append(
                f"smoothed by {1 - self.slope:.3g}" if self.is_smoothed else "with smoothing or a further term"
            )
        return f"loss: {', '.join(parts)}"


@dataclass(frozen=True)
class Scored:
    """A loss as the clauses get it."""

    loss: Loss
    hints: Hints

    @cached_property
    def logits(self) -> Tensor:
        passes = self.loss.passes
        output = passes.full(passes.case(passes.whole.sizes.length))
        if "x" not in passes.whole.tokens or output.shape[1] != passes.whole.sizes.length:
            raise NotRun("it has no logits for each position of token ids")
        return output

    @cached_property
    def sample(self) -> tuple[Case, list[Tensor]]:
        """The case of those logits, and draws of labels."""
        passes, words = self.loss.passes, self.logits.shape[-1]
        case = passes.case(passes.whole.sizes.length)
        draws = [passes.case(case.sizes.length, seed).x % words for seed in range(1, DRAWS + 1)]
        return case, draws if self.loss.argument else [case.x]

    @cached_property
    def reading(self) -> Reading:
        case, draws = self.sample
        if not (fit := first_fit(torch.stack([self.loss(case, labels) for labels in draws]), self.logits, draws)):
            raise NotRun("it is no cross-entropy of the logits that it returns")
        return fit[0]


def first_fit(values: Tensor, output: Tensor, draws: list[Tensor]) -> tuple[Reading, Slip | None] | None:
    """The first formula that fits, and the slip that it stands for."""
    for (scores, cause, detail), shift in itertools.product(_rivals(output, log_probabilities(output)), (1, 0, 2, -1)):
        reading = _fitted(values, scores, draws, shift)
        # Scores and their log-softmax give the same line but for its intercept.
        if reading and (reading.is_plain or cause is not NO_LOG_SOFTMAX):
            return reading, (cause, detail) if cause else None
    return None


def measured_fault(loss: Loss, case: Case, scores: Tensor, labels: Tensor) -> Finding:
    pairs = pairs_of(loss, case, scores, labels) if loss.argument else None
    if not pairs or is_aligned(pairs):
        raise NotRun("it is no cross-entropy of the logits that it returns, and no known slip explains it")
    shown = ", ".join(f"label {list(label)} meets logits {list(at)}" for label, at in list(pairs.items())[:4])
    evidence = f"Observed by changing one label at a time, as [row, position]: {shown}."
    shift = commonest_shift(pairs)
    if shift in (None, 0, 1):
        return loss.fault(SCRAMBLED, evidence)
    return loss.fault(SHIFT, evidence, _token_at(shift))


def _token_at(shift: int | None) -> str:
    return f"the token at a distance of {shift:+}, not +1" if shift else "its own token"


def _means(scores: Tensor, draws: list[Tensor], shift: int) -> Tensor:
    return torch.stack([terms_of(scores, labels, shift).mean() for labels in draws])


def _rivals(output: Tensor, right: Tensor) -> Iterator[tuple[Tensor, Cause | None, str]]:
    batch, length, width = output.shape
    if not same(output, right):
        yield output, NO_LOG_SOFTMAX, "raw outputs"
    yield right, None, ""
    yield right.exp(), NO_LOG_SOFTMAX, "probabilities"
    yield right.exp().log_softmax(-1), PROBABILITIES, ""
    yield output.log_softmax(1), NO_LOG_SOFTMAX, "a log-softmax over the positions"
    yield output.log_softmax(0), NO_LOG_SOFTMAX, "a log-softmax over the batch"
    for kept in (length, length - 1):
        viewed = output[:, :kept].reshape(batch, width, kept).mT.log_softmax(-1)
        yield torch.cat([viewed, right[:, kept:]], 1), SCRAMBLED, "the vocabulary axis is moved by a reshape"


def _fitted(values: Tensor, scores: Tensor, draws: list[Tensor], shift: int) -> Reading | None:
    means = _means(scores, draws, shift)
    if len(draws) == 1:  # no line can be fitted, so only the plain mean is recognised
        return Reading(scores, shift) if same(values, means) else None
    slope = float((values[1:] - values[0]) @ (means[1:] - means[0]) / (means[1:] - means[0]).square().sum())
    is_line = slope > 1e-3 and same(values[1:] - values[0], slope * (means[1:] - means[0]))
    return Reading(scores, shift, slope, float(values[0] - slope * means[0])) if is_line else None


def pairing_slip(loss: Loss, case: Case, reading: Reading, labels: Tensor) -> Slip | None:
    made_inside = _input_shift(loss, case, labels)
    ahead = reading.shift + (made_inside or 0)
    if ahead not in (0, 1) or (ahead == 0 and (not loss.argument or made_inside is not None)):
        return SHIFT, _token_at(ahead)
    if reading.shift and reading.is_plain and abs(reading.slope * labels.numel() - reading.scored) < 1e-4:
        return COUNT, f"{labels.numel()}, though {reading.scored} labels are scored"
    return None


def _input_shift(loss: Loss, case: Case, labels: Tensor) -> int | None:
    """How far the labels are shifted to make the decoder's input, if the module does that."""
    if not (inside := loss.without_target()):
        return None
    changed = torch.cat([labels[:, :2], labels[:, 2:].roll(1, 1)], 1)
    try:
        one, other = (inside.called(case, each)[0] for each in (labels, changed))
    except REFUSALS:
        return None
    moved = [not same(a, b) for a, b in zip(one.unbind(1), other.unbind(1), strict=True)]
    return moved.index(True) - 2 if True in moved[2:] and True not in moved[:2] else None


def paired(scores: Tensor, labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    length = labels.shape[1]
    return scores[:, max(-shift, 0) : length - max(shift, 0)], labels[:, max(shift, 0) : length + min(shift, 0)]


def terms_of(scores: Tensor, labels: Tensor, shift: int) -> Tensor:
    scores, labels = paired(scores, labels, shift)
    return -scores.gather(-1, labels[..., None] % scores.shape[-1])[..., 0]

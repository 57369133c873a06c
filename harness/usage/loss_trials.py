"""The loss is the mean cross-entropy of each logit against the token that it predicts.

Across label draws, the loss is a line in the right cross-entropy. Smoothing and sums change that line's slope, and an
auxiliary term its intercept, so the pairing of logits and labels is found whatever else the loss holds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..calling.hints import Hints, stated_pad_ids
from ..core.case import Case
from ..core.causes import Cause
from ..core.clause import NotRun
from ..core.usage import Trial
from ..tracing.ops import REFUSALS
from .generation import log_probabilities
from .loss import Loss
from .passes import NotOffered, same

LENGTH, DRAWS = 7, 4
SHOULD = "The loss should be the mean of -log softmax(logits at t)[token at t + 1] over the labels that count."


def _cause(id: str, does: str, fix: str) -> Cause:
    return Cause(f"loss.{id}", does, SHOULD, fix)


SHIFT = _cause(
    "shift",
    "The logits at each position are scored against {another token than the next}.",
    "Pair `logits[:, :-1]` with `ids[:, 1:]`, in one place only.",
)
PROBABILITIES = _cause(
    "from-probabilities",
    "The cross-entropy is given probabilities, and takes their softmax again.",
    "Pass the logits to `cross_entropy`.",
)
NO_LOG_SOFTMAX = _cause(
    "not-log-probabilities",
    "The loss is the negative mean of {something else than log-probabilities}.",
    "Use `cross_entropy` on logits, or `nll_loss` on `log_softmax(logits, -1)`.",
)
SCRAMBLED = _cause(
    "scrambled",
    "Logits meet the labels of other positions: {the two are flattened in different orders}.",
    "Flatten both in the same order, and move the vocabulary axis with `transpose`, never with `view`.",
)
COUNT = _cause(
    "count",
    "The sum is divided by {another number than that of the labels that are scored}.",
    "Count the labels after the shift, and without the ignored ones.",
)
IGNORED = _cause(
    "ignored-labels",
    "Ignored labels {are not left out of the sum}.",
    "Shift the mask with the labels, and apply it to every term. `cross_entropy(ignore_index=...)` does both.",
)


@dataclass(frozen=True)
class Reading:
    """loss = slope * mean(-scores[t, label at t + shift]) + intercept"""

    scores: Tensor  # [batch, length, word]
    shift: int
    slope: float
    intercept: float

    @property
    def scored(self) -> int:
        return len(self.scores) * (self.scores.shape[1] - abs(self.shift))

    @property
    def is_smoothed(self) -> bool:
        """As torch smooths, or not at all."""
        uniform = -float(_paired(self.scores, self.scores, self.shift)[0].mean())
        return self.slope <= 1 + 1e-6 and abs(self.intercept - (1 - self.slope) * uniform) < 1e-6

    @property
    def is_plain(self) -> bool:
        return abs(self.intercept) < 1e-6 * max(self.slope, 1)

    def __str__(self) -> str:
        parts = ["the labels are shifted inside" if self.shift else "the caller must shift the labels"]
        if self.is_plain and abs(self.slope - 1) > 1e-6:
            parts.append("summed" if abs(self.slope - self.scored) < 1e-4 else f"times {self.slope:.3g}")
        elif not self.is_plain:
            parts.append(
                f"smoothed by {1 - self.slope:.3g}" if self.is_smoothed else "with smoothing or a further term"
            )
        return f"loss: {', '.join(parts)}"


def sample(loss: Loss) -> tuple[Case, Tensor, list[Tensor]]:
    """A case, its logits, and draws of labels."""
    passes = loss.passes
    if "x" not in passes.whole.tokens:
        raise NotRun("its full pass does not take token ids")
    case = passes.case(LENGTH if passes.runs(passes.case(LENGTH)) else passes.whole.sizes.length)
    output = passes.full(case)
    if output.shape[1] != case.sizes.length:
        raise NotRun("it has no logits for each position")
    draws = [passes.case(case.sizes.length, seed).x % output.shape[-1] for seed in range(1, DRAWS + 1)]
    return case, output, draws if loss.argument else [case.x]


def loss_trial(loss: Loss) -> tuple[Trial, Reading]:
    case, output, draws = sample(loss)
    values = torch.stack([loss(case, labels) for labels in draws])
    right = log_probabilities(output)
    for scores, cause, detail in _rivals(output, right):
        for shift in (1, 0, 2, -1):
            if not (reading := _fitted(values, scores, draws, shift)):
                continue
            # A difference between two draws cannot tell logits from their log-softmax, but an exact value can.
            if cause is NO_LOG_SOFTMAX and not reading.is_plain:
                continue
            fault = (cause, detail) if cause else _pairing_fault(loss, case, reading, draws[0])
            proper = torch.stack([_terms(right, labels, 1 if shift else 0).mean() for labels in draws])
            if not fault:
                expected = reading.slope * proper + reading.intercept
                return Trial(
                    values, expected, None, str(reading), (*filter(None, [loss.argument]), *loss.flags)
                ), reading
            evidence = f"Confirmed: that formula reproduces the loss, {values[0]:.4f}."
            wanted = torch.stack([_terms(right, labels, int(shift != 1 or bool(cause))).mean() for labels in draws])
            wanted = proper if cause or fault[0] is COUNT else wanted
            return Trial(values, wanted, loss.fault(fault[0], evidence, fault[1])), reading
    raise NotRun("it is no cross-entropy of the logits that it returns, and no known slip explains it")


def _rivals(output: Tensor, right: Tensor) -> Iterator[tuple[Tensor, Cause | None, str]]:
    batch, length, width = output.shape
    if not same(output, right):
        yield output, NO_LOG_SOFTMAX, "raw outputs"
    yield right, None, ""
    yield right.exp(), NO_LOG_SOFTMAX, "probabilities"
    yield right.exp().log_softmax(-1), PROBABILITIES, ""
    yield output.log_softmax(1), NO_LOG_SOFTMAX, "a log-softmax over the positions"
    yield output.log_softmax(0), NO_LOG_SOFTMAX, "a log-softmax over the batch"
    yield right.transpose(0, 1).reshape(output.shape), SCRAMBLED, ""
    yield right.reshape(length, batch, width).transpose(0, 1), SCRAMBLED, ""
    for kept in (length, length - 1):
        viewed = output[:, :kept].reshape(batch, width, kept).mT.log_softmax(-1)
        yield torch.cat([viewed, right[:, kept:]], 1), SCRAMBLED, "the vocabulary axis is moved by a reshape"


def _fitted(values: Tensor, scores: Tensor, draws: list[Tensor], shift: int) -> Reading | None:
    means = torch.stack([_terms(scores, labels, shift).mean() for labels in draws])
    if len(draws) == 1:  # no line can be fitted, so only the plain mean is recognised
        return Reading(scores, shift, 1.0, 0.0) if same(values, means) else None
    slope = float((values[1:] - values[0]) @ (means[1:] - means[0]) / (means[1:] - means[0]).square().sum())
    is_line = slope > 1e-3 and same(values[1:] - values[0], slope * (means[1:] - means[0]))
    return Reading(scores, shift, slope, float(values[0] - slope * means[0])) if is_line else None


def _pairing_fault(loss: Loss, case: Case, reading: Reading, labels: Tensor) -> tuple[Cause, str] | None:
    made_inside = _input_shift(loss, case, labels)
    ahead = reading.shift + (made_inside or 0)
    if ahead not in (0, 1) or (ahead == 0 and (not loss.argument or made_inside is not None)):
        return SHIFT, {-1: "the token before it", 0: "its own token"}.get(ahead, f"the token {ahead} places on")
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


def ignored_trial(loss: Loss, reading: Reading, hints: Hints) -> Trial:
    if not loss.argument:
        raise NotOffered("it takes no labels")
    case, _, draws = sample(loss)
    hidden = torch.arange(case.sizes.length) >= case.sizes.length - 1 - torch.arange(len(case.x))[:, None]
    hidden[0, 1:3] = True  # as in a prompt
    for id in (-100, -1, *stated_pad_ids(loss.passes.borrowed.module, hints)[:2], 0):
        marked = [labels.masked_fill(hidden, id) for labels in draws[:2]]
        try:
            values = torch.stack([loss(case, labels) for labels in marked])
        except REFUSALS:
            continue
        if trial := _ignoring(loss, reading, values, marked, id):
            return trial
    raise NotRun("it ignores none of the labels -100, -1, 0 and the padding id")


def _ignoring(loss: Loss, reading: Reading, values: Tensor, draws: list[Tensor], id: int) -> Trial | None:
    """None if the id is a label like any other."""
    is_exact = reading.is_plain or reading.is_smoothed
    spread = (1 - reading.slope) * (not reading.is_plain) * -reading.scores.mean(-1)
    kept = _paired(reading.scores, draws[0] != id, reading.shift)[1]
    is_sum = reading.is_plain and reading.slope > 1 + 1e-6
    count = reading.scored if is_sum else int(kept.sum())

    def by(formula: Callable[[Tensor], Tensor], lowest: int = 0) -> Tensor:
        terms = [reading.slope * _terms(reading.scores, each.clamp(min=lowest), reading.shift) for each in draws]
        return torch.stack([formula(each + _paired(spread, spread, reading.shift)[0]) for each in terms])

    def fits(formula: Tensor) -> bool:
        return same(values, formula) if is_exact else same(values.diff(), formula.diff())

    expected = by(lambda terms: terms[kept].sum() / count)
    if fits(by(lambda terms: ((terms * kept).sum(1) / kept.sum(1)).mean())):
        return Trial(values, values, None, f"label {id} is ignored, and each row weighs the same")
    if fits(expected):
        return Trial(values, expected if is_exact else values, None, f"label {id} is ignored")
    width = reading.scores.shape[-1]
    if id >= -width and fits(by(Tensor.mean, -width)):
        return None
    unshifted = int((draws[0] != id).sum())
    rivals = [
        (by(lambda terms: terms[kept].sum() / reading.scored), COUNT, "a count that includes the ignored labels"),
        (by(lambda terms: terms[kept].sum() / unshifted), COUNT, "a count of the labels before the shift"),
        (by(Tensor.mean), IGNORED, "are scored as token 0"),
    ]
    cause, detail = next(((cause, detail) for formula, cause, detail in rivals if fits(formula)), (IGNORED, ""))
    if not (detail or is_exact):
        raise NotRun("its further terms hide how it ignores labels")
    evidence = f"Observed: with {int((~kept).sum())} of {kept.numel()} labels set to {id}, it is {values[0]:.4f}"
    evidence += f", and the others alone give {expected[0]:.4f}."
    return Trial(values, expected, loss.fault(cause, evidence, detail))


def _paired(scores: Tensor, labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    length = labels.shape[1]
    return scores[:, max(-shift, 0) : length - max(shift, 0)], labels[:, max(shift, 0) : length + min(shift, 0)]


def _terms(scores: Tensor, labels: Tensor, shift: int) -> Tensor:
    scores, labels = _paired(scores, labels, shift)
    return -scores.gather(-1, labels[..., None] % scores.shape[-1])[..., 0]

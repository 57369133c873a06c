"""An ignored label is in neither the loss's sum nor its count."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...calling.hints import Hints, stated_pad_ids
from ...core.clause import NotRun
from ...core.usage import Trial
from ...tracing.ops import REFUSALS
from .loss import Loss
from .loss_causes import COUNT, IGNORED
from .loss_trials import Reading, paired, sample, terms_of
from .passes import NotOffered, same


def ignored_trial(loss: Loss, reading: Reading, hints: Hints) -> Trial:
    if not loss.argument:
        raise NotOffered("it takes no labels")
    case, draws = sample(loss, reading.scores.shape[-1])
    hidden = torch.arange(case.sizes.length) >= case.sizes.length - torch.arange(len(case.x))[:, None] % 3
    hidden[0, 1] = True  # as in a prompt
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
    kept = paired(reading.scores, draws[0] != id, reading.shift)[1]
    is_sum = reading.is_plain and reading.slope > 1 + 1e-6
    count = reading.scored if is_sum else int(kept.sum())

    def by(formula: Callable[[Tensor], Tensor], lowest: int = 0) -> Tensor:
        terms = [reading.slope * terms_of(reading.scores, each.clamp(min=lowest), reading.shift) for each in draws]
        return torch.stack([formula(each + paired(spread, spread, reading.shift)[0]) for each in terms])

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

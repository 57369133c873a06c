"""Where no formula fits a loss, measure which logits each label meets, by changing that label alone."""

from collections import Counter

import torch
from torch import Tensor

from ...core.case import Case
from .loss import Loss

Position = tuple[int, int]  # row and place


def pairs_of(loss: Loss, case: Case, scores: Tensor, labels: Tensor) -> dict[Position, Position] | None:
    """For each label that is scored, the position of its logits. None if some label follows no position's."""
    base, pairs = loss(case, labels), {}
    for row, place in torch.ones_like(labels).nonzero().tolist():
        own = int(labels[row, place])
        others = [word for word in labels.unique().tolist() if word != own][:3]
        moves = torch.stack([loss(case, _with(labels, row, place, word)) - base for word in others])
        if moves.abs().max() < 1e-12:
            continue
        candidates = scores[..., [own]] - scores[..., others]  # [batch, length, other]
        matches = (torch.cosine_similarity(candidates, moves, -1) > 1 - 1e-10).nonzero().tolist()
        if len(matches) != 1:
            return None
        pairs[row, place] = tuple(matches[0])
    return pairs


def commonest_shift(pairs: dict[Position, Position]) -> int | None:
    """How far most labels stand after their logits. None if most meet the logits of other rows or distances."""
    shifts = Counter(place - at for (row, place), (other, at) in pairs.items() if row == other)
    return next((shift for shift, count in shifts.most_common(1) if 2 * count > len(pairs)), None)


def is_aligned(pairs: dict[Position, Position]) -> bool:
    offsets = {(row - other, place - at) for (row, place), (other, at) in pairs.items()}
    return offsets <= {(0, 0)} or offsets <= {(0, 1)}


def _with(labels: Tensor, row: int, place: int, word: int) -> Tensor:
    changed = labels.clone()
    changed[row, place] = word
    return changed

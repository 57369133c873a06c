"""How a loss's targets relate to the token ids that the model was given."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .record import Lookup, Loss

SURE = 0.98  # of the targets must agree
FEWEST = 8  # targets to tell by


@dataclass(frozen=True)
class Aligned:
    """Rows first, whatever layout the script uses."""

    lookup: Lookup
    is_turned: bool  # whether the script looks the ids up with positions first
    are_targets_turned: bool
    targets: Tensor
    counted: Tensor
    shift: int  # the target at a position is the input so many positions later

    @property
    def ids(self) -> Tensor:
        return self.lookup.ids.T if self.is_turned else self.lookup.ids


def aligned(loss: Loss) -> Aligned | None:
    """The next token if any input fits that way: a copying task's source also equals its target."""
    return min(_alignments(loss), key=lambda each: (each.shift != 1, each.shift), default=None)


def _alignments(loss: Loss) -> Iterator[Aligned]:
    for lookup, is_turned, are_turned in itertools.product(loss.lookups, (False, True), (False, True)):
        ids = lookup.ids.T if is_turned else lookup.ids
        rows, length = ids.shape
        scored = loss.targets.numel() // max(rows, 1)
        if rows * scored != loss.targets.numel() or not 0 <= length - scored <= 1 or ids.min() == ids.max():
            continue
        given = loss.targets, loss.counted
        targets, counted = (x.reshape(scored, rows).T if are_turned else x.reshape(rows, scored) for x in given)
        for shift in 0, 1, 2:
            reach = max(min(scored, length - shift), 0)
            agrees = (targets[:, :reach] == ids[:, shift : shift + reach])[counted[:, :reach]]
            if len(agrees) >= FEWEST and agrees.float().mean() >= SURE:
                yield Aligned(lookup, is_turned, are_turned, targets, counted, shift)


def run_lengths(ids: Tensor, token: int) -> tuple[Tensor, Tensor]:
    """Of a token at the start and at the end of each row."""
    is_token = (ids == token).long()
    return is_token.cumprod(1).sum(1), is_token.flip(1).cumprod(1).sum(1)


def pad_id(batches: Sequence[Tensor]) -> int | None:
    """The token that fills rows up to unequal extents, and stands nowhere else. A start token may share its id."""
    for token in {int(each) for ids in batches for each in torch.cat([ids[:, 0], ids[:, -1]]).unique()}:
        runs = [torch.maximum(*run_lengths(ids, token)) for ids in batches]
        stray = sum(
            int((ids[:, 1:] == token).sum(1).sub(own).clamp(min=0).sum())
            for ids, own in zip(batches, runs, strict=True)
        )
        lengths = torch.cat(runs)
        if not stray and len(lengths.unique()) > 2 and (lengths > 1).float().mean() > 0.1:
            return token
    return None

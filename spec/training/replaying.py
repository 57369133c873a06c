"""Replay the run's first micro-batch with noise on some of its tokens."""

import torch

from transformer_spec.core.clause import NotRun
from transformer_spec.tracing.ops import REFUSALS, describe


def moves(run, lookup, where, watched):
    """Whether noise on the tokens `where` moves the logits `watched`. Both are laid out as the script has them."""
    if not run.replay:
        raise NotRun("its forward pass is no single call of a module")
    try:
        before, again, after = (run.replay(lookup.number, mask) for mask in (None, None, where))
    except REFUSALS as error:
        raise NotRun(f"its call could not be replayed: {describe(error)}") from error
    if before.shape[:-1] == watched.shape[::-1] != watched.shape:
        watched = watched.T
    if before.shape[:-1].numel() != watched.numel() or not watched.any():
        raise NotRun("its logits are not laid out as its tokens are")
    before, again, after = (each.flatten(0, -2)[watched.flatten()].float() for each in (before, again, after))
    if not torch.equal(before, again):
        raise NotRun("two replays differ anyway")
    rounding = 5e-2 if run.casts else 1e-4
    return bool((after - before).abs().max() > rounding * before.std())


def laid_out(aligned, where, watched):
    """From masks over [row, position]."""
    watched = torch.nn.functional.pad(watched, (0, where.shape[1] - watched.shape[1]))
    if aligned.is_turned != aligned.are_targets_turned and len(where) == where.shape[1]:
        raise NotRun("its batch has as many rows as positions, and is turned on the way")
    return aligned.lookup, where.T if aligned.is_turned else where, watched.T if aligned.are_targets_turned else watched


def next_tokens(aligned):
    """In each row, all that follows the middle one of its counted positions, and the counted ones up to there."""
    counted = aligned.counted
    middle = (counted.cumsum(1) < (counted.sum(1, keepdim=True) + 1) // 2).sum(1, keepdim=True)
    later = torch.arange(aligned.ids.shape[1]) > middle
    return laid_out(aligned, later, counted & ~later[:, : counted.shape[1]])

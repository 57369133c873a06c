"""Name what a cached step does wrong, by comparing each of its attentions with the same one in the full pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.causes import Cause, Finding, Place
from ...core.compare import COARSE
from . import cache_causes as causes
from .listening import Attended
from .passes import same


@dataclass(frozen=True)
class Step:
    """One row's cached step, and the full pass that ends at the same position."""

    cached: Sequence[Attended]
    full: Sequence[Attended]
    placed: Sequence[Attended]  # a full pass with the step's last token at every position
    padded: bool = False


def blame(step: Step, evidence: str) -> Finding:
    """The attentions are paired from the last, as an encoder may run in the full pass only."""
    pairs = list(zip(step.cached[::-1], step.full[::-1], strict=False))[::-1]
    for number, (ours, theirs) in enumerate(pairs, len(step.full) - len(pairs)):
        if ours.queries.shape[1:] != theirs.queries.shape[1:] or ours.keys.shape[1:] != theirs.keys.shape[1:]:
            return causes.DIFFERS.seen(", and its attention has other shapes", evidence, [ours.place])
        if found := _queries(step, number, ours, theirs) or _entries(step, ours, theirs):
            origin = _origin(step, number, ours, theirs) if found[0] in (causes.RESTART, causes.OFFSET) else None
            return found[0].seen(found[1], evidence, [origin or ours.place])
    return causes.DIFFERS.seen(", outside its attentions" if pairs else "", evidence)


def _origin(step: Step, number: int, ours: Attended, theirs: Attended) -> Place | None:
    """The line that counts all the positions in the full pass, and the wrong ones in this step."""
    taken = _position_taken(step, number, ours)
    wrong = range(taken + 1 - len(ours.queries), taken + 1)
    lines = {place for counted, place in theirs.counted if counted == range(len(theirs.queries))}
    return next((place for counted, place in ours.counted if counted == wrong and place in lines), None)


def _position_taken(step: Step, number: int, ours: Attended) -> int:
    """Of the last query, or -1."""
    is_placed = len(step.placed) == len(step.full)
    return int(_positions(ours.queries[-1:], step.placed[number].queries)[0]) if is_placed else -1


def _queries(step: Step, number: int, ours: Attended, theirs: Attended) -> tuple[Cause, str] | None:
    count, last = len(ours.queries), len(theirs.queries) - 1
    used = ours.keys[ours.seen.any(0)]
    if not used.any(1).all():
        return causes.EMPTY_SLOTS, ""
    if count > last + 1 or len(used) > len(theirs.keys) == last + 1:
        return causes.REPEATED, ""
    if same(ours.queries, theirs.queries[-count:]):
        return None
    taken = _position_taken(step, number, ours)
    if taken == count - 1 != last:
        return causes.RESTART, ""
    if taken not in (-1, last):
        return causes.OFFSET, f"the token at position {last} is given position {taken}"
    if taken == last or same(ours.queries.norm(dim=1), theirs.queries[-count:].norm(dim=1)):
        return causes.OFFSET, ""
    return causes.DIFFERS, " before this attention's queries"


def _entries(step: Step, ours: Attended, theirs: Attended) -> tuple[Cause, str] | None:
    position = _positions(ours.keys, theirs.keys)  # of each slot
    used = ours.seen.any(0)
    if (strange := used & (position < 0)).any():
        return _strange_keys(step, ours, theirs, ours.keys[strange])
    if len(position[used].unique()) < used.sum() and not _is_cross(ours, theirs, position):
        return causes.REPEATED, ""
    if ours.values is not None and theirs.values is not None and ours.values.shape[1:] == theirs.values.shape[1:]:
        values = ours.values[used]
        if not same(values, theirs.values[position[used]]):
            if (_positions(values, theirs.values) >= 0).all():
                return causes.ORDER, ""
            others = [each.values for each in step.full if each is not theirs]
            return (causes.OTHER_LAYER if _among(values, others) else causes.ALTERED), "values"
    slots = (position[:, None] == torch.arange(len(theirs.keys))).double()  # [slot, position]
    wanted = theirs.seen[-len(ours.queries) :]
    if not torch.equal(seen := ours.seen.double() @ slots > 0, wanted):
        return _mask(step, ours, position, seen, wanted)
    weights = theirs.weights[:, -len(ours.queries) :].nan_to_num()
    return None if same(ours.weights.nan_to_num() @ slots, weights) else (causes.BIAS, "")


def _is_cross(ours: Attended, theirs: Attended, position: Tensor) -> bool:
    """Whole copies of a source leave the softmax as it was."""
    return len(theirs.queries) != len(theirs.keys) and len(position[position >= 0].bincount().unique()) == 1


def _strange_keys(step: Step, ours: Attended, theirs: Attended, strange: Tensor) -> tuple[Cause, str]:
    if _among(strange, [theirs.values]):
        return causes.SWAPPED, ""
    if _among(strange, [each.keys for each in step.full if each is not theirs]):
        return causes.OTHER_LAYER, "keys"
    lengths = strange.norm(dim=1, keepdim=True), theirs.keys.norm(dim=1, keepdim=True)
    if (_positions(*lengths) < 0).any():
        return causes.ALTERED, "keys"
    newest_is_right = _among(theirs.keys[-1:], [ours.keys])
    return (causes.ROTATED_AGAIN if newest_is_right else causes.KEY_POSITIONS), ""


def _mask(step: Step, ours: Attended, position: Tensor, seen: Tensor, wanted: Tensor) -> tuple[Cause, str]:
    count, length = wanted.shape
    past = torch.ones_like(wanted).tril(length - count)
    held = torch.isin(torch.arange(length), position)
    extra, missing = seen & ~wanted, wanted & ~seen
    has_window = bool((past & ~wanted).any()) and not step.padded
    if held.all() and (position[position >= 0].diff() < 0).any():
        return causes.ORDER, ""
    if missing.any() and len(ours.keys) > count and torch.equal(ours.seen, torch.ones_like(ours.seen).tril()):
        return causes.TOP_LEFT, ""
    if step.padded and (extra & ~wanted.any(0)).any():
        return causes.PADDING, ""
    if (extra & ~past).any():
        return causes.FUTURE, ""
    if has_window:
        return causes.WINDOW, "more" if extra.any() else "fewer"
    if (lost := missing.any(0) & ~held).any():
        return causes.DROPPED, f"the keys of positions {lost.nonzero().flatten().tolist()[:8]}"
    return causes.MASK_FORGETS, ""


def _positions(rows: Tensor, table: Tensor) -> Tensor:
    """Where each row stands in the table, or -1. Among equal entries, where it would stand if both end together."""
    distance = torch.cdist(rows.nan_to_num(), table.nan_to_num(), p=torch.inf)
    equal = distance <= COARSE * table.nan_to_num().abs().max()
    usual = torch.arange(len(rows))[:, None] + max(len(table) - len(rows), 0)
    remoteness = (torch.arange(len(table)) - usual).abs().masked_fill(~equal, 2**30)
    return remoteness.argmin(1).masked_fill(~equal.any(1), -1)


def _among(rows: Tensor, tables: Sequence[Tensor | None]) -> bool:
    comparable = [table for table in tables if table is not None and table.shape[1:] == rows.shape[1:]]
    return any((_positions(rows, table) >= 0).any() for table in comparable)

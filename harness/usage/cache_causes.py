"""Name what a cached step does wrong, by comparing each of its attentions with the same one in the full pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.causes import Cause, Finding
from ..core.compare import COARSE
from .listening import Attended
from .passes import same

SHOULD = "A cached step should give what the full pass gives at the same positions."


def _cause(id: str, does: str, fix: str) -> Cause:
    return Cause(f"cache.{id}", does, SHOULD, fix, explains=("generation.not-greedy", "generation.padding-counts"))


RESTART = _cause(
    "positions-restart",
    "With a cache, positions start again from 0 at each call.",
    "Start the new tokens' positions at the number of tokens that came before.",
)
OFFSET = _cause(
    "position-offset",
    "With a cache, {a new token gets another position than in the full pass}.",
    "Read the number of earlier tokens once, before any layer adds to the cache, and count on from there.",
)
KEY_POSITIONS = _cause(
    "key-positions",
    "With a cache, a new key is not rotated to its position, though its query is.",
    "Rotate the new queries and the new keys by the same positions.",
)
ROTATED_AGAIN = _cause(
    "keys-rotated-again",
    "Cached keys come back with another rotation: they are rotated twice, or stored before they are rotated.",
    "Rotate each key once, when it is new, and store the result.",
)
OTHER_LAYER = _cause(
    "other-layer",
    "An attention reads the {keys or values} that another attention cached.",
    "Give each attention an entry of its own, and index the cache by layer.",
)
SWAPPED = _cause(
    "keys-and-values-swapped",
    "Cached values are read as keys.",
    "Unpack the cache in the order in which it was packed.",
)
ALTERED = _cause(
    "entries-altered",
    "The {keys or values} that come from the cache are not those that were attended to when they were new.",
    "Store keys and values exactly as attention uses them, after any norm, and join them along the position axis.",
)
EMPTY_SLOTS = _cause(
    "empty-slots",
    "Queries attend to slots of the cache that nothing was written to.",
    "Write at the tokens' own positions, and cut the cache to its filled length or mask the rest.",
)
REPEATED = _cause(
    "entries-repeated",
    "The same position is in the cache more than once.",
    "Feed only the tokens that the cache has not seen, and append only their keys.",
)
DROPPED = _cause(
    "entries-dropped",
    "The cache lacks {keys that the query should see}.",
    "Store the old keys together with the new, and attend to all of them.",
)
ORDER = _cause(
    "out-of-order",
    "The cache's entries are not in the order that its mask or its values assume.",
    "Put the new keys and the new values after the old.",
)
TOP_LEFT = _cause(
    "causal-mask-top-left",
    "With a cache, the causal mask is aligned top left, so a new query sees only the first keys.",
    "Shift the triangle by the number of cached keys. `is_causal=True` is right only while the cache is empty.",
)
FUTURE = _cause(
    "chunk-sees-future",
    "When several tokens are fed at once, each sees those after it.",
    "Keep a causal mask among the new tokens, shifted by the number of cached keys.",
)
MASK_FORGETS = _cause(
    "mask-forgets-the-past",
    "With a cache, the mask hides keys that the full pass attends to.",
    "Build the mask for the cached keys and the new ones together.",
)
WINDOW = _cause(
    "window",
    "With a cache, a query sees {another number of} earlier keys than its window allows in the full pass.",
    "Apply the same window, measured from the query's own position, with and without a cache.",
)
PADDING = _cause(
    "padding-forgotten",
    "With a cache, padded keys are attended to.",
    "Keep the padding mask for the cached keys, and apply it at every step.",
)
BIAS = _cause(
    "score-bias",
    "With a cache, the same queries and keys get other weights: a bias or a scale of the scores differs.",
    "Measure distances from the query's own position, which is not its index in the chunk.",
)
STALE = _cause(
    "stale-state",
    "A second prompt is affected by the first.",
    "Empty every layer's cache and set every position counter to 0 before a new prompt.",
)
STEP_FAILS = _cause(
    "step-fails",
    "The cache takes several new tokens at once, but a single one fails with {an error}.",
    "Build the mask with one row for each new token and one column for each cached or new key.",
)
DIFFERS = _cause(
    "differs",
    "A cached step differs from the full pass{}.",
    "Compare the two passes layer by layer, on the positions that are named.",
)

CERTAIN = EMPTY_SLOTS, FUTURE, OFFSET  # in a first call, any other difference may come from a wrong guess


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
            return DIFFERS.seen(", and its attention has other shapes", evidence, [ours.place])
        if found := _queries(step, number, ours, theirs) or _entries(step, ours, theirs):
            return found[0].seen(found[1], evidence, [ours.place])
    return DIFFERS.seen(", outside its attentions" if pairs else "", evidence)


def _queries(step: Step, number: int, ours: Attended, theirs: Attended) -> tuple[Cause, str] | None:
    count, last = len(ours.queries), len(theirs.queries) - 1
    used = ours.keys[ours.seen.any(0)]
    if not used.any(1).all():
        return EMPTY_SLOTS, ""
    if count > last + 1 or len(used) > len(theirs.keys) == last + 1:
        return REPEATED, ""
    if same(ours.queries, theirs.queries[-count:]):
        return None
    is_placed = len(step.placed) == len(step.full)
    taken = int(_positions(ours.queries[-1:], step.placed[number].queries)[0]) if is_placed else -1
    if taken == count - 1 != last:
        return RESTART, ""
    if taken not in (-1, last):
        return OFFSET, f"the token at position {last} is given position {taken}"
    if taken == last or same(ours.queries.norm(dim=1), theirs.queries[-count:].norm(dim=1)):
        return OFFSET, ""
    return DIFFERS, " before this attention's queries"


def _entries(step: Step, ours: Attended, theirs: Attended) -> tuple[Cause, str] | None:
    position = _positions(ours.keys, theirs.keys)  # of each slot
    used = ours.seen.any(0)
    if (strange := used & (position < 0)).any():
        return _strange_keys(step, ours, theirs, ours.keys[strange])
    if len(position[used].unique()) < used.sum() and not _is_cross(ours, theirs, position):
        return REPEATED, ""
    if ours.values is not None and theirs.values is not None and ours.values.shape[1:] == theirs.values.shape[1:]:
        values = ours.values[used]
        if not same(values, theirs.values[position[used]]):
            if (_positions(values, theirs.values) >= 0).all():
                return ORDER, ""
            others = [each.values for each in step.full if each is not theirs]
            return (OTHER_LAYER if _among(values, others) else ALTERED), "values"
    slots = (position[:, None] == torch.arange(len(theirs.keys))).double()  # [slot, position]
    wanted = theirs.seen[-len(ours.queries) :]
    if not torch.equal(seen := ours.seen.double() @ slots > 0, wanted):
        return _mask(step, ours, position, seen, wanted)
    weights = theirs.weights[:, -len(ours.queries) :].nan_to_num()
    return None if same(ours.weights.nan_to_num() @ slots, weights) else (BIAS, "")


def _is_cross(ours: Attended, theirs: Attended, position: Tensor) -> bool:
    """Whole copies of a source leave the softmax as it was."""
    return len(theirs.queries) != len(theirs.keys) and len(position[position >= 0].bincount().unique()) == 1


def _strange_keys(step: Step, ours: Attended, theirs: Attended, strange: Tensor) -> tuple[Cause, str]:
    if _among(strange, [theirs.values]):
        return SWAPPED, ""
    if _among(strange, [each.keys for each in step.full if each is not theirs]):
        return OTHER_LAYER, "keys"
    lengths = strange.norm(dim=1, keepdim=True), theirs.keys.norm(dim=1, keepdim=True)
    if (_positions(*lengths) < 0).any():
        return ALTERED, "keys"
    newest_is_right = _among(theirs.keys[-1:], [ours.keys])
    return (ROTATED_AGAIN if newest_is_right else KEY_POSITIONS), ""


def _mask(step: Step, ours: Attended, position: Tensor, seen: Tensor, wanted: Tensor) -> tuple[Cause, str]:
    count, length = wanted.shape
    past = torch.ones_like(wanted).tril(length - count)
    held = torch.isin(torch.arange(length), position)
    extra, missing = seen & ~wanted, wanted & ~seen
    has_window = bool((past & ~wanted).any()) and not step.padded
    if held.all() and (position[position >= 0].diff() < 0).any():
        return ORDER, ""
    if missing.any() and len(ours.keys) > count and torch.equal(ours.seen, torch.ones_like(ours.seen).tril()):
        return TOP_LEFT, ""
    if step.padded and (extra & ~wanted.any(0)).any():
        return PADDING, ""
    if (extra & ~past).any():
        return FUTURE, ""
    if has_window:
        return WINDOW, "more" if extra.any() else "fewer"
    if (lost := missing.any(0) & ~held).any():
        return DROPPED, f"the keys of positions {lost.nonzero().flatten().tolist()[:8]}"
    return MASK_FORGETS, ""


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

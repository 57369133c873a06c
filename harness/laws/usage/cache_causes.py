"""The ways in which a cache goes wrong."""

from ...core.causes import Cause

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

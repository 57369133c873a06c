"""Which keys an attention hides, how firmly, and which mask it has built in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....core.case import future
from ....core.causes import Cause, design
from ....core.formula import Attention, Reach, distances
from ....tracing.graph import Node
from ..part import Deviation, Found, Part, Unknown, fault
from .grid import Weighing
from .windows import read_windows

FIRM = -1e4  # no trained score overcomes this
FIRM_IN_WINDOWS = -80.0  # the Swin Transformer adds -100 to its bias, and its heirs have kept that
MASKING = ("masked_fill", "where", "add")

WINDOW = design("mask.window", "Each query sees {only a window or a chunk of the keys}.", at=MASKING)
CAUSAL_SHAPE = Cause(
    "mask.causal-shape",
    "The built-in causal mask {has the wrong shape}.",
    "Each position should see itself and the earlier ones, and no others.",
    "Block `torch.ones(n, n).triu(1)`, or keep `torch.ones(n, n).tril()`.",
    at=MASKING,
    explains=("mask.causal-missing", "cache.window"),
)
WINDOW_SHAPE = Cause(
    "mask.window-shape",
    "The window {hides the wrong keys}.",
    "Each position should see itself and the nearest keys before it.",
    "Keep the keys with `0 <= query - key < window`.",
    at=MASKING,
    explains=("mask.causal-missing",),
)
INVERTED = Cause(
    "mask.inverted",
    "An attention reads the mask the other way round from {the code that builds it}, so it attends to just what "
    "should be hidden.",
    "The code that builds a mask and every attention that reads it should agree on what True means.",
    "Negate the mask where it is built, or where it is applied.",
    at=MASKING,
    explains=("mask.padding-unmasked",),
)
WEAK_FILL = Cause(
    "mask.weak-fill",
    "Blocked scores {are not lowered enough}, so blocked keys keep a weight.",
    "They should be -inf, or so low that the softmax gives them nothing.",
    "Fill blocked scores with `-inf` or `torch.finfo(dtype).min`. A boolean mask cannot be added or multiplied.",
    at=(*MASKING, "mul"),
)
CAP_LATE = Cause(
    "scores.cap-after-mask",
    "The scores are capped after they are masked, which lifts blocked ones to {minus the cap}, so they keep a weight.",
    "The cap should fall on the scores before the mask does.",
    "Apply `cap * tanh(scores / cap)` first, then the mask.",
    at=("tanh", "clamp"),
    explains=("declared.causal-ignored",),
)
LATE = Cause(
    "mask.after-softmax",
    "The mask falls after the softmax, so blocked keys still take their share and the weights do not sum to 1.",
    "It should fall on the scores.",
    "Mask the scores, then take the softmax.",
    at=("masked_fill", "mul", "last"),
)
MISSHAPEN: dict[str, Callable[[int, int], Tensor]] = {
    "is shifted by one, so each word sees the next": lambda queries, keys: future(queries, keys, 2),
    "is shifted by one, so no word sees itself": lambda queries, keys: future(queries, keys, 0),
    "is inverted, so each word sees only the later ones": lambda queries, keys: ~future(queries, keys),
    "is transposed, so it hides the past and shows the future": lambda queries, keys: future(keys, queries).T,
    "hides every key but the word itself": lambda queries, keys: distances(queries, keys) != 0,
}


@dataclass(frozen=True)
class Hiding:
    """What an attention does to keep keys out, as [batch, head, query, key]."""

    resting: Tensor  # the logits where all products are zero
    early: Tensor  # hidden before the softmax
    late: Tensor  # given no weight after it
    deviation: Deviation | None  # where hidden keys still count

    @property
    def hidden(self) -> Tensor:
        return self.early | self.late

    @property
    def bias(self) -> Tensor:
        return self.resting.masked_fill(self.early, 0)


def is_causal(part: Part) -> bool:
    return isinstance(part.form, Attention) and bool(part.form.built_in and part.form.built_in.causal)


def hiding_of(weighing: Weighing, scale: float = 1.0, cap: float | None = None, bias: Tensor | None = None) -> Hiding:
    """`bias` is what the logits rest at without any mask, where that is known."""
    resting = weighing.logits_of(0.0)
    fill = (
        FIRM_IN_WINDOWS if weighing.is_in_blocks else FIRM * min(1.0, abs(scale))
    )  # it may be scaled along with the scores
    firm = resting <= fill * 0.999
    filled = (weighing.logits_of(1.0) == resting) & ~firm
    lowered, by = _lowered(resting if bias is None else resting - bias, firm | filled)
    early = firm | filled | lowered
    shares = weighing.shares_of(logits := torch.where(early, resting, weighing.noise()))
    late = (shares <= 0) & (shares == weighing.shares_of(torch.where(early, resting, weighing.noise(1)))) & ~early
    late &= ~early.all(-1, keepdim=True)
    scoring, deviation = weighing.scoring.nodes, None
    filled = filled & (shares != 0) & ~early.all(-1, keepdim=True)  # a row without keys may be filled to avoid NaN
    if filled.any():
        fill = float(resting[filled].max())
        capped = cap is not None and abs(fill + cap) < 1e-3 * cap
        deviation = Deviation(
            *((CAP_LATE, f"{fill:g}") if capped else (WEAK_FILL, f"are set to {fill:g}")), None, scoring
        )
    elif lowered.any():
        deviation = Deviation(WEAK_FILL, f"get {by:g} added", None, scoring)
    elif (late & ~(early | late).all(-1, keepdim=True)).any() and torch.allclose(
        shares[~late & ~early], logits.softmax(-1)[~late & ~early]
    ):
        deviation = Deviation(LATE, "", None, weighing.normalising.nodes)
    return Hiding(resting, early, late, deviation)


def _lowered(resting: Tensor, ignored: Tensor) -> tuple[Tensor, float]:
    """A bias that takes two values only is a mask. Also returns the step between them."""
    if ignored.all():
        return ~ignored, 0.0
    low, high = resting[~ignored].aminmax()
    is_low, is_high = ((resting - each).abs() <= 1e-12 * (1 + each.abs()) for each in (low, high))
    two_valued = bool((is_low | is_high | ignored).all())
    return is_low & ~is_high & ~ignored & two_valued, float(low - high)


def read_built_in(hiding: Hiding, given: Tensor, weighing: Weighing) -> Found:
    """`given` [batch, 1, query, key] marks what the caller's masks hide, where nothing can be told."""
    hidden, nodes = hiding.hidden, [*weighing.scoring.nodes, *weighing.normalising.nodes]
    known = ~given.expand_as(hidden)

    def matches(pattern: Tensor) -> bool:
        return not bool(((hidden != pattern) & known).any())

    if not (hidden & known).any():
        return Found()
    observed = "Observed on the scores."
    weak = Found([replace(hiding.deviation, evidence=observed)] if hiding.deviation else [])
    if reach := next((each for each in reaches(hidden, known) if matches(each(*hidden.shape[2:]))), None):
        return weak + _described(reach, nodes)
    if bool((hidden == hidden[0, 0]).all()) and (windows := read_windows(hidden[0, 0], nodes)):
        return weak + windows
    if hidden.all():
        return fault(INVERTED, "", nodes, observed)
    if problem := _misshapen(hidden[0, 0], matches):
        return weak + fault(*problem, nodes, observed) + Found(fields={"built_in": Reach()})
    raise Unknown("a built-in mask of its own")


def reaches(hidden: Tensor, known: Tensor) -> list[Reach]:
    """The masks that this pattern suggests."""
    seen = (~hidden & known).any(0).any(0)
    found = [Reach(), Reach(from_the_end=True)]
    for from_the_end in (False, True) if seen.any() else ():
        window = int(distances(len(seen), seen.shape[1], from_the_end)[seen].abs().max()) + 1
        found += [Reach(causal, window, None, from_the_end) for causal in (True, False) if window > 1]
        found += [Reach(causal, None, window, from_the_end) for causal in (True, False) if window > 1]
    return found


def _described(reach: Reach, nodes: list[Node]) -> Found:
    facts = {"causal": "causal"} if reach.causal else {}
    if not (reach.window or reach.chunk):
        return Found(fields={"built_in": reach}, facts=facts)
    extent = f"a window of {reach.window}" if reach.window else f"chunks of {reach.chunk}"
    return Found([Deviation(WINDOW, extent, None, nodes)], {"built_in": reach}, facts=facts | {"window": extent})


def _misshapen(hidden: Tensor, matches: Callable[[Tensor], bool]) -> tuple[Cause, str] | None:
    queries, keys = hidden.shape
    back = distances(queries, keys)
    if detail := next((detail for detail, pattern in MISSHAPEN.items() if matches(pattern(queries, keys))), None):
        return CAUSAL_SHAPE, detail
    nearest = int(back[hidden & (back > 0)].min()) if (hidden & (back > 0)).any() else keys
    farthest, first = int(back[hidden].max()), int((~hidden[-1]).sum())
    windows = {
        "hides the far past and leaves the future open": back >= nearest,
        "is inverted, so it hides the nearest keys and shows the far ones": (back <= farthest) & (back != 0),
        "is inverted, so it hides the word and its nearest keys": back <= farthest,
        "keeps the first keys of the sentence, not the nearest": (back < 0) | (torch.arange(keys) >= first),
    }
    if detail := next((detail for detail, pattern in windows.items() if matches(pattern)), None):
        return WINDOW_SHAPE, detail
    leaks = (~hidden & (back < 0)).nonzero()
    start = int(leaks[:, 1].min()) if len(leaks) else 0
    if start > 4 and torch.equal(hidden[:start, :start], future(start, start)):
        return CAUSAL_SHAPE, f"holds for the first {start} positions only, and past them words see later ones"
    return None

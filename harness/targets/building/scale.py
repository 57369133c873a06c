"""Small sizes in place of large or absent ones, with the relations between them kept."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from ..meanings import USUAL, meaning
from .calls import Call
from .guesses import WIDTH

HEADS, HEAD_WIDTH = 4, 24  # a quarter of the head is still even, for rotary schemes that turn only a share
OTHER_HEAD_WIDTH = 20  # where it was not the width over the heads
INNER = 160
WINDOW = 4  # the side of one on a plane
LONGEST = 512
FIXED_LENGTH = re.compile(r"seq(uence)?_?len(gth)?", re.IGNORECASE).fullmatch  # every input may have to be that long
VOCABULARIES = "vocabulary", "target vocabulary"
LENGTHS = "length", "window", "fixed length"
SMALL_VOCABULARIES = 53, 59, 61, 67
FEWEST_WORDS = 6  # with fewer, it holds only its special tokens, since its data was not read
ESSENTIAL = "width", "heads", "layers", "length", *VOCABULARIES  # a configuration may leave these None, to be set later
Sizes = dict[tuple[str, int], int]  # by meaning and old value


class Widths(Enum):
    SMALL = auto()  # only large ones are changed
    AS_WRITTEN = auto()
    STANDARD = auto()  # the same for every file, so that files can be compared


@dataclass(frozen=True)
class Scale:
    meanings: dict[str, str]
    absent: dict[str, Any]  # by meaning
    sizes: Sizes
    layers: list[int]  # those that are kept
    divides: bool  # whether the written sizes fit together, as the small ones do

    def __call__(self, name: str, value: Any, owner: Call) -> Any:
        meant = self.meanings.get(name, "")
        if value is WIDTH:
            return self.absent["width"]
        if value is ... or (owner.is_config and meant in ESSENTIAL and (value is None or _is_int(value, -1))):
            return self.absent.get(meant, self.absent["width"])
        return self.of(name, value)

    def of(self, name: str, value: Any) -> Any:
        """What takes the place of a value that is there."""
        meant = self.meanings.get(name, "")
        if meant == "device" and "cuda" in str(value):
            return "cpu"
        if isinstance(value, list | tuple) and self.sizes.get(("layers", len(value)), len(value)) < len(value):
            return type(value)(value[layer] for layer in self.layers)
        if type(value) is not int:
            return value
        if meant in ("", "edge"):  # a large number that equals a size is that size
            followed = [self.sizes.get((each, value)) for each in ("width", *VOCABULARIES, "inner")]
            return next(filter(None, followed), value) if value > HEADS * HEAD_WIDTH or meant else value
        return self.sizes.get((meant, value), value)

    @property
    def cuts_layers(self) -> bool:
        return any(meant == "layers" and new < old for (meant, old), new in self.sizes.items())

    def replaced(self) -> set[float]:
        """The old widths, in the forms in which code may have written them out."""
        widths = [old for (meant, old), new in self.sizes.items() if meant in ("width", "head width") and old != new]
        counts = [old for (meant, old), new in self.sizes.items() if meant in ("heads", "inner") and old != new]
        return {*counts, *(width**power for width in widths for power in (1, 0.5, -0.5))}


def _is_int(value: Any, wanted: int) -> bool:
    return type(value) is int and value == wanted


def scale(
    settings: list[tuple[str, Any]],
    by_use: Mapping[str, str],
    widths: Widths,
    hints: Mapping[str, Any],
    deep: bool,
    long: bool,
) -> Scale:
    meanings = _meanings(settings, by_use)
    written = defaultdict[str, list[int]](list)
    for name, value in settings:
        if type(value) is int and name in meanings and (value > 0 or meanings[name] in VOCABULARIES and value == 0):
            written[meanings[name]].append(value)
    sizes = _widths(written, set(meanings.values()), widths, hints.get("heads"))
    depth = max(written["layers"], default=0)
    layers = [*range(depth)] if deep else _layers_kept(depth, settings, written["period"])
    shortened = [old for old in written["layers"] if not deep and (old > len(layers) or widths is Widths.STANDARD)]
    sizes |= {("layers", old): len(layers) for old in shortened}
    sizes |= _vocabularies(written, hints.get("pad_id") or 0) | _others(written, set(meanings.values()))
    sizes = {key: new for key, new in sizes.items() if not (key[0] == "image" and widths is Widths.AS_WRITTEN)}
    sizes = {key: new for key, new in sizes.items() if not (long and key[0] in LENGTHS)}
    new = {meant: sizes.get((meant, max(olds)), max(olds)) for meant, olds in written.items() if olds}
    return Scale(meanings, _absent(new, hints), sizes, layers, _divides(written))


def _divides(written: Mapping[str, list[int]]) -> bool:
    width, heads, key_heads = (max(written[meant], default=0) for meant in ("width", "heads", "key heads"))
    return not (heads and width % heads and not written["head width"]) and not (key_heads and heads % key_heads)


def _meanings(settings: list[tuple[str, Any]], by_use: Mapping[str, str]) -> dict[str, str]:
    found = {name: meant for name, _ in settings if (meant := meaning(name))}
    # A use is weaker evidence than a name: `width // stride` does not make a stride the heads where those are named.
    usable = {name for name, value in settings if value is ... or by_use.get(name) not in found.values()}
    found |= {name: by_use[name] for name in usable & by_use.keys() if name not in found or len(name) == 1}
    found |= {name: "vocabulary" for name in found if found[name] == "edge" and by_use.get(name) == "vocabulary"}
    words = [name for name in found if found[name] == "vocabulary"]
    if len(words) > 1 and not {"width", "hidden"} & set(found.values()):  # `num_embeddings` may be the width
        found |= {name: "width" for name in words if by_use.get(name) == "width"}
    found |= {name: "fixed length" for name, value in settings if FIXED_LENGTH(name) and type(value) is int}
    if {"image", "patch"} & set(found.values()):
        found |= {name: "colours" for name in found if name.lower() in ("channels", "in_channels", "input_channels")}
    # hidden_size is the feed-forward's size beside d_model, and otherwise the model's width.
    widths = [value for name, value in settings if found.get(name) == "width"]
    for name, value in settings:
        if found.get(name) == "hidden":
            same = type(value) is int and any(_is_int(each, value) for each in widths)
            found[name] = (
                "inner" if widths and not same and ("inner" not in found.values() or value is not ...) else "width"
            )
    return found


def _widths(written: Mapping[str, list[int]], present: set[str], widths: Widths, hinted: int | None) -> Sizes:
    width = max(written["width"] or written["edge"], default=0)
    heads, head = (max(written[meant], default=0) for meant in ("heads", "head width"))
    adjustable = bool({"width", "edge"} & present)
    large = (width or (heads or HEADS) * (head or HEAD_WIDTH)) > HEADS * HEAD_WIDTH
    toy = 0 < width < 4 * heads  # with so narrow a head, a wrong scale is hardly another number
    if widths is Widths.AS_WRITTEN or not adjustable or not (large or toy or widths is Widths.STANDARD):
        return {}
    count = hinted or (heads if 0 < heads <= HEADS and widths is Widths.SMALL else HEADS)
    new = count * HEAD_WIDTH
    sizes = {("width", old): new for old in [width, *written["width"]] if old == width > 0 or old > new}
    sizes |= {("heads", old): count for old in written["heads"]}
    sizes |= {("inner", old): INNER for old in written["inner"] if old > INNER}
    for old in written["key heads"]:
        sizes["key heads", old] = count if old == heads else 2 if old > 1 and count % 2 == 0 else 1
    for old in [*written["head width"], *([width // heads] if width >= heads > 0 else [])]:
        apart = width and heads and old * heads != width
        sizes["head width", old] = new if old == width else OTHER_HEAD_WIDTH if apart else HEAD_WIDTH
    return sizes


def _layers_kept(depth: int, settings: list[tuple[str, Any]], periods: list[int]) -> list[int]:
    """At least two, one whole period, and the first of each kind that a list with an entry for each layer tells."""
    lists = [value for _, value in settings if isinstance(value, list | tuple) and len(value) == depth]
    kinds = [repr([each[layer] for each in lists]) for layer in range(depth)]
    first = range(max([2, *(period + 1 for period in periods if period < depth)]))
    return sorted({*first, *map(kinds.index, kinds)})


def _vocabularies(written: Mapping[str, list[int]], pad_id: int) -> Sizes:
    """Equal ones stay equal, as their weights may be tied. Special tokens move inside them."""
    unfit = sorted({old for meant in VOCABULARIES for old in written[meant] if not FEWEST_WORDS <= old <= 300})
    if not unfit or pad_id >= SMALL_VOCABULARIES[0]:
        return {}
    sizes = {(meant, old): new for old, new in zip(unfit, SMALL_VOCABULARIES, strict=False) for meant in VOCABULARIES}
    tokens = sorted({old for old in written["pad"] + written["token"] if old >= SMALL_VOCABULARIES[0]}, reverse=True)
    moved = {old: SMALL_VOCABULARIES[0] - number for number, old in enumerate(tokens, 1)}
    return sizes | {(meant, old): new for old, new in moved.items() for meant in ("pad", "token")}


def _others(written: Mapping[str, list[int]], present: set[str]) -> Sizes:
    sizes = {("length", old): LONGEST for old in written["length"] if old > 2 * LONGEST}
    sizes |= {("window", old): LONGEST // 4 for old in written["window"] if old >= LONGEST}
    patch = max(written["patch"], default=USUAL["patch"] * ("patch" in present))
    sizes |= {("fixed length", old): USUAL["length"] for old in written["fixed length"] if old > 64}
    sizes |= {("image", old): 3 * patch for old in written["image"] if old > 8 * patch > 0}
    if written["image"] and written["window"]:  # each stage halves the plane, and the first two are to hold windows
        sizes |= {("window", old): WINDOW for old in written["window"] if old > WINDOW}
        sizes |= {("image", old): 4 * WINDOW * patch for old in written["image"] if old > 4 * WINDOW * patch > 0}
    sizes |= {("classes", old): USUAL["classes"] for old in written["classes"] if old > 300}
    if any(old > 8 for old in written["experts"]):
        sizes |= {("experts", old): 8 for old in written["experts"]}
        sizes |= {("chosen experts", old): 3 for old in written["chosen experts"] if old > 3}
    return sizes


def _absent(known: Mapping[str, int], hints: Mapping[str, Any]) -> dict[str, Any]:
    """Values that fit those that are there."""
    head = known.get("head width")
    fitting = (count for count in (HEADS, 2, 3, 5, 1) if known.get("width", 0) % count == 0)
    heads = known.get("heads") or hints.get("heads") or next(fitting)
    width = known.get("width") or heads * (head or HEAD_WIDTH)
    chosen = {"width": width, "edge": width, "heads": heads, "head width": head or width // heads, "inner": INNER}
    chosen |= {"key heads": 2 if heads % 2 == 0 else 1, "pad": hints.get("pad_id") or 0, "period": 2}
    return USUAL | chosen | {"image": 3 * known.get("patch", USUAL["patch"])}

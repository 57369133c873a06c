"""A function that builds a mask, from a length or from token ids. Whichever sense it has, the pattern must be right."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.case import Case, Sizes, additive, future
from ...core.causes import Finding
from ...core.formula import softmax
from ...core.subject import Subject
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS, Widen, defined_at
from ..masks.causes import JOINED, QUERY_AXIS
from ..parts.attention.mask import CAUSAL_SHAPE, FIRM, MISSHAPEN, WEAK_FILL
from .calls import Alone, Choices, argument_lists, results_of

SIZES = Sizes(3, 7, 7)
LENGTH, PAD = object(), object()  # stand for what each call fills in
CHOICES: Choices = {
    "device": ["cpu"],
    "dtype": [torch.float64],
    "pad.*(id|tok|val)|^pad$": [PAD],
    "batch": [SIZES.batch],
    "lens|lengths": ["lengths"],
    "": [LENGTH, "ids"],
}
Builder = Callable[[Tensor], Tensor]  # from padding [batch, length] to the mask as it is built


def read_mask_builder(borrowed: Borrowed) -> Alone | None:
    """A fault is named only if no way of calling it gives a sound mask."""
    padding = torch.arange(SIZES.length) >= torch.tensor([[7], [5], [4]])
    found = []
    for build in _builders(borrowed):
        with contextlib.suppress(*REFUSALS):
            found += _read(borrowed, build, padding)
    return min(found, key=lambda each: len(each.findings), default=None)


def _builders(borrowed: Borrowed) -> Iterator[Builder]:
    def build(arguments: dict[str, Any], pad_id: int, padding: Tensor) -> Tensor:
        ids = torch.full(padding.shape, 9).masked_fill(padding, pad_id)
        filled = {LENGTH: padding.shape[1], PAD: pad_id, "ids": ids, "lengths": (~padding).sum(1)}
        with Widen():
            return results_of(borrowed.module, {name: filled.get(each, each) for name, each in arguments.items()})[0]

    for arguments in argument_lists(borrowed.module, CHOICES):
        for pad_id in range(3):
            yield lambda padding, arguments=arguments, pad_id=pad_id: build(arguments, pad_id, padding)  # type: ignore[misc]


def _read(borrowed: Borrowed, build: Builder, padding: Tensor) -> list[Alone]:
    mask, length = build(padding), SIZES.length
    values = mask.double().unique()
    if len(values) != 2 or values[1] > 1 or mask.shape[-1] not in (1, length):
        return []
    is_added = mask.is_floating_point() and bool(values[0] < 0)
    keys, later, real = padding[:, None], future(length, length), ~padding[:, :, None]
    sound = {"the future": later, "padding": keys, "padding and the future": keys | later}
    faulty = [
        (CAUSAL_SHAPE, detail, pattern(length, length) | each)
        for detail, pattern in MISSHAPEN.items()
        for each in (keys, keys & False)
    ]
    faulty += [(JOINED, "", keys & later), (QUERY_AXIS, "", ~real), (QUERY_AXIS, "", ~real | later)]
    found = []
    for blocking in values[:1] if is_added else values:

        def hidden(padding: Tensor, blocking: Tensor = blocking) -> Tensor:
            return _by_row(build(padding).double() == blocking, *padding.shape)

        def matches(pattern: Tensor, hides: Tensor = hidden(padding)) -> bool:  # noqa: B008
            return not bool(((hides != pattern) & real).any())

        sense = "added" if is_added else f"{bool(blocking) if mask.dtype == torch.bool else int(blocking)} = blocked"
        places = [defined_at(borrowed.module)]
        is_weak = is_added and blocking > FIRM
        weak = [WEAK_FILL.seen(f"get {blocking:g} added", "Observed in the mask.", places)] if is_weak else []
        misjoined = torch.equal(hidden(padding), keys & later)  # at the real queries it looks like a padding mask
        for what in (what for what, pattern in sound.items() if matches(pattern) and not misjoined):
            subject = _subject(borrowed, hidden, "padding" in what, "future" in what, float(blocking) if weak else None)
            found.append(Alone(subject, tuple(weak), (f"a mask that hides {what}", sense)))
        for cause, detail, pattern in faulty:
            if matches(pattern) and (
                cause is not QUERY_AXIS or torch.equal(hidden(padding), pattern.expand(-1, -1, length))
            ):
                finding: Finding = cause.seen(detail, f"Observed in the mask, read as {sense}.", places)
                found.append(
                    Alone(_subject(borrowed, hidden, False, cause is not QUERY_AXIS), (finding,), ("a mask", sense))
                )
    return found


def _by_row(mask: Tensor, batch: int, length: int) -> Tensor:
    """[batch, query, key]."""
    if mask.ndim == 2 and mask.shape == (batch, length):
        mask = mask[:, None]
    return (mask[:, 0] if mask.ndim == 4 else mask).expand(batch, length, length)


def _subject(borrowed: Borrowed, hidden: Builder, padded: bool, causal: bool, fill: float | None = None) -> Subject:
    """Plain attention under that mask. `fill` is what it adds, if that is too little."""

    def call(case: Case) -> Tensor:
        padding = case.padding.get("x", torch.zeros(case.x.shape[:2], dtype=torch.bool))
        bias = additive(hidden(padding)) if fill is None else hidden(padding) * fill
        return softmax(case.x @ case.x.mT / 4 + bias) @ case.x

    return Subject(
        borrowed.module, "mask", call, {"x": 4}, padded=("x",) * padded, sides=("right",), causal=causal, sizes=SIZES
    )

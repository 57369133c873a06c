"""Which attentions may be causal, and which must be."""

import contextlib
import re
from collections.abc import Iterator

import torch

from ...calling.hints import submodules
from ...core.causes import Cause, Finding
from ...tracing.borrow import Borrowed, training
from ...tracing.ops import REFUSALS, leaves
from ..leaks import READS_AHEAD, sees_the_future
from ..parts.attention.mask import is_causal
from ..parts.attention.read import site_of
from ..parts.part import Deviation, Part
from ..parts.projection import is_weighted
from ..wiring.reading import Reading
from .read import Masks

MISSING = Cause(
    "mask.causal-missing",
    "{Self-attention is not causal}, so a prediction can read the word that it is to predict.",
    "Where a model predicts the next word at every position, self-attention should hide the later ones.",
    "Apply a triangular mask in every self-attention of the decoder.",
    at=("softmax",),
)
MISPLACED = Cause(
    "mask.causal-misplaced",
    "A causal mask falls on {the encoder or the cross-attention}, so early positions see only the start of the source.",
    "Only the decoder's self-attention should be causal.",
    "Give this attention the source's padding mask and no other.",
    at=("masked_fill", *MISSING.at),
    explains=("attention.equal-lengths", "mask.padding-unmasked", "mask.wrong-attention"),
)
NOT_CAUSAL = Cause(
    "mask.not-causal",
    "{Every position sees the whole input}.",
    "That is right for an encoder, and for decoding one word at a time. It is wrong for scoring whole targets.",
    "Nothing to change, unless this is used to predict next words at all positions at once.",
    "note",
)
OBSERVED = "Observed on this attention's scores."
OF_MASKED_WORDS = re.compile(r"mlm|mask(ed)?_?(lm|lang|word|token)|seg(ment)?_?emb|token_type|nsp", re.I).search


def causality(borrowed: Borrowed, reading: Reading, masks: Masks) -> Iterator[Finding]:
    def at(cause: Cause, parts: list[Part], detail: str) -> Iterator[Finding]:
        roles = reading.wiring.roles if reading.wiring else {}
        return (part.finding(Deviation(cause, detail, evidence=OBSERVED), roles[part]) for part in parts)

    read = [part for part in reading.attentions if part.form and part.inside]
    for site, word in (("cross", "the cross-attention"), ("source", "the encoder")) if len(read) > 1 else ():
        yield from at(MISPLACED, [part for part in read if site_of(part) == site and is_causal(part)], word)
    own = [part for part in read if site_of(part) == "self"]
    open_parts, predicts = [part for part in own if not is_causal(part)], predicts_everywhere(reading)
    one_stack = reading.wiring and len(reading.wiring.walks) < 2 or "memory" in reading.widths
    if 0 < len(open_parts) < len(own) and (predicts or one_stack) and not masks.unread:
        yield from at(MISSING, open_parts, "Some self-attentions are causal and others are not")
    if len(open_parts) < len(own) or not predicts or "self" in masks.paired:
        return
    case = masks.convention.case()
    if not open_parts and (reading.faults or not sees_the_future(borrowed, masks.convention, case)):
        return
    causal_in_training = False
    with contextlib.suppress(*REFUSALS), training(borrowed):
        causal_in_training = not sees_the_future(borrowed, masks.convention, case, fresh=False)
    if causal_in_training and not reading.faults:
        yield NOT_CAUSAL.seen("The causal mask is applied in training mode only")
    elif _is_for_masked_words(borrowed, reading, masks):
        yield NOT_CAUSAL.seen("Every position sees the whole input")
    elif not masks.unread and (masks.heard or not any("mask" in name for name in masks.idle)):
        detail = "The model predicts at every position with no causal mask"
        yield from at(MISSING, open_parts, detail)
        if not open_parts:
            detail = "An output" if own else "The model predicts at every position, and sees later words"
            yield (READS_AHEAD if own else MISSING).seen(detail, "Observed on its output.")


def predicts_everywhere(reading: Reading) -> bool:
    convention, whole = reading.convention, reading.whole
    if "x" not in convention.tokens or whole.output.value.shape[:2] != whole.case.x.shape:
        return False
    in_all, in_layers = (sum(map(is_weighted, trace.nodes)) for trace in (whole, reading.trace))
    has_head = in_all > (in_layers if reading.ends else 0)
    return "memory" in convention.widths or (has_head and whole.output.value.shape[-1] == convention.widths["x"])


def is_due_to_be_causal(borrowed: Borrowed, reading: Reading, masks: Masks) -> bool:
    """Whether it predicts next words, or some of its self-attentions are causal, and no caller passes the mask."""
    predicts = predicts_everywhere(reading) and not _is_for_masked_words(borrowed, reading, masks)
    in_part = any(is_causal(part) for part in reading.attentions if site_of(part) == "self")
    return "self" not in masks.paired and (predicts or in_part)


def _is_for_masked_words(borrowed: Borrowed, reading: Reading, masks: Masks) -> bool:
    """One stack with no triangle, which masks padding or has a part that only such models have."""
    says_so = any(map(OF_MASKED_WORDS, borrowed.paths.values()))
    return "memory" not in reading.widths and bool(masks.padded or says_so) and not _holds_a_triangle(borrowed, reading)


def _holds_a_triangle(borrowed: Borrowed, reading: Reading) -> bool:
    tensors = leaves([[*vars(each).values()] for each in submodules(borrowed.module)])
    held = [x.squeeze() for x in tensors if x.layout == torch.strided]
    marks = [x != x[0, -1] for x in held if x.ndim == 2 and len(x) == x.shape[1] > 0]
    triangular = any(torch.equal(mark, torch.ones_like(mark).tril()) for mark in marks)
    return triangular or any(node.op in ("tril", "triu") for node in reading.whole.nodes)

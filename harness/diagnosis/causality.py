"""Which attentions may be causal, and which must be."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ..calling.hints import submodules
from ..core.causes import Cause, Finding
from ..core.compare import COARSE
from ..core.formula import causal
from ..parts.cuts import PRODUCTS, Cuts
from ..tracing.ops import leaves
from .attention import Heads, no_mask
from .channels import Masks
from .reading import Reading
from .stages import Explained
from .training import trace_in_training

MISSING = Cause(
    "mask.causal-missing",
    "{}, so a prediction can read the word that it is to predict.",
    "Where a model predicts the next word at every position, self-attention should hide the later ones.",
    "Apply a triangular mask in every self-attention of the decoder.",
    at=("softmax", "scaled_dot_product_attention", "multi_head_attention_forward"),
)
MISPLACED = Cause(
    "mask.causal-misplaced",
    "A causal mask falls on {}, so early positions see only the start of the source.",
    "Only the decoder's self-attention should be causal.",
    "Give this attention the source's padding mask and no other.",
    at=("masked_fill", *MISSING.at),
    explains=("attention.equal-lengths", "mask.padding-unmasked", "mask.wrong-attention"),
)
NOT_CAUSAL = Cause(
    "mask.not-causal",
    "{}.",
    "That is right for an encoder, and for decoding one word at a time. It is wrong for scoring whole targets.",
    "Nothing to change, unless this is used to predict next words at all positions at once.",
    "note",
)
OBSERVED = "Confirmed: the formula {} a causal mask reproduces this attention."


def causality(reading: Reading, masks: Masks) -> Iterator[Finding]:
    by_site: dict[str, list[Explained]] = {site: [] for site in ("self", "cross", "source")}
    for stage, site in masks.listener.attentions:
        by_site[site].append(stage)
    if len(masks.listener.attentions) > 1:
        for site, word in (("cross", "the cross-attention"), ("source", "the encoder")):
            yield from (
                each.finding(MISPLACED, word, OBSERVED.format("with")) for each in by_site[site] if _is_causal(each)
            )
    open_stages = [stage for stage in by_site["self"] if not _is_causal(stage)]
    if len(open_stages) < len(by_site["self"]):
        detail = "Some self-attentions are causal and others are not"
    elif open_stages and "self" not in masks.paired and _predicts_everywhere(reading):
        detail = "The model predicts at every position with no causal mask"
        if _causal_in_training(reading, open_stages[0]):
            yield NOT_CAUSAL.seen("The causal mask is applied in training mode only")
            return
        # A masked-word model looks alike, but hides its padding and keeps no triangle.
        if not by_site["cross"] and masks.padded and not _holds_a_triangle(reading):
            yield NOT_CAUSAL.seen("Every position sees the whole input")
            return
    else:
        return
    if not masks.unread_names:  # one of them may be the causal mask
        yield from (stage.finding(MISSING, detail, OBSERVED.format("without")) for stage in open_stages)


def _is_causal(stage: Explained) -> bool:
    return bool(stage.fit and stage.fit.form.built_in)


def _predicts_everywhere(reading: Reading) -> bool:
    convention, output = reading.convention, reading.whole.output.value
    if "x" not in convention.tokens or output.shape[:2] != reading.whole.case.x.shape:
        return False
    whole, layers = (
        sum(node.op in PRODUCTS | {"linear"} for node in trace.nodes) for trace in (reading.whole, reading.trace)
    )
    return "memory" in convention.widths or (whole > layers and output.shape[-1] == convention.widths["x"])


def _holds_a_triangle(reading: Reading) -> bool:
    modules = submodules(reading.borrowed.module)
    squares = [x.squeeze() for each in modules for x in leaves(list(vars(each).values())) if x.squeeze().ndim == 2]
    marks = [square != square[0, -1] for square in squares if len(square) == square.shape[1]]
    triangular = any(torch.equal(mark, torch.ones_like(mark).tril()) for mark in marks)
    return triangular or any(node.op in ("tril", "triu") for node in reading.whole.nodes)


def _causal_in_training(reading: Reading, stage: Explained) -> bool:
    assert stage.fit and stage.packing
    trace = trace_in_training(reading.borrowed, reading.body(reading.convention), reading.trace.case)
    position = [each for each in reading.stages if each.attends].index(stage)
    for cut in Cuts.of(trace).attentions[position : position + 1]:
        form = replace(stage.fit.form, built_in=causal)
        return Heads.of(cut, stage.packing).error(form, no_mask(cut, stage.packing)) <= COARSE
    return False

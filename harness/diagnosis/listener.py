"""Hand a module one mask at a time, and see from its trace what each attention makes of it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.case import SITES, Case, additive
from ..core.compare import COARSE, difference
from ..core.formula import Attention
from ..parts.cuts import Cuts, Sublayer
from ..tracing.trace import Trace
from . import scores
from .attention import Heads, shallow_fill, weak_fills
from .fit import Deviation, changed, ways
from .masking import JOINED, PLACEMENT
from .stages import Explained

OBEYS, IGNORES, INVERTS, ON_QUERIES, DROPS_CAUSAL, DEVIATES, UNKNOWN = range(7)


@dataclass(frozen=True)
class Answer:
    stage: Explained
    site: str
    reaction: int
    deviation: Deviation | None = None
    picture: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class Listener:
    """The explained attentions of a module, to be recognised again in other traces."""

    attentions: list[tuple[Explained, str]]  # with their sites

    def answers(self, trace: Trace, hidden: Callable[[str], Tensor | None], keyed: str | None) -> list[Answer] | None:
        """`hidden(site)` is the mask under test; `keyed` names the stream if it is a padding mask."""
        cuts = Cuts.of(trace).attentions
        if [len(cut.firsts) for cut in cuts] != [len(stage.sublayer.firsts) for stage, _ in self.attentions]:
            return None
        known: dict[str, Deviation] = {}
        pairs = zip(self.attentions, cuts, strict=True)
        return [_answer(stage, site, cut, trace.case, hidden(site), keyed, known) for (stage, site), cut in pairs]


def _answer(
    stage: Explained,
    site: str,
    cut: Sublayer,
    case: Case,
    hidden: Tensor | None,
    keyed: str | None,
    known: dict[str, Deviation],
) -> Answer:
    assert stage.fit and stage.packing
    heads, form = Heads.of(cut, stage.packing), stage.fit.form
    clear = case.unmasked().bias(site)
    real = torch.ones(clear.shape[0], clear.shape[2], dtype=torch.bool)
    if keyed == SITES[site][0] and keyed in case.padding:
        real = ~case.padding[keyed]

    def error(form: Attention, bias: Tensor) -> float:
        rows = real & ~form.mask(bias).isneginf().all(-1)[:, 0]  # what a query without keys gets is no fault
        return heads.error(form, bias, rows) if rows.any() else torch.inf

    unmasked = error(form, clear)
    fits = hidden is not None and hidden.shape[3] == clear.shape[3] and hidden.shape[2] in (1, clear.shape[2])
    if hidden is None or not fits:
        return Answer(stage, site, IGNORES if unmasked <= COARSE else UNKNOWN)
    bias, opposite = clear + additive(hidden), clear + additive(~hidden)
    # Spellings of one fault that agree without a mask may differ under one.
    twins = ways(*(each.cause for each in stage.fit.deviations if each.cause is scores.SOFTMAX_TWICE))
    form = min([form, *(changed(form, [way]) for way in twins)], key=lambda each: max(error(each, bias), 1e-12))
    errors = {OBEYS: error(form, bias), IGNORES: unmasked, INVERTS: error(form, opposite)}
    errors[DROPS_CAUSAL] = error(replace(form, built_in=None), bias) if form.built_in else torch.inf
    expected = heads.by(form, bias)
    picture = None if expected is None else (expected[-1], heads.merged[-1])
    reaction = min(errors, key=lambda each: max(errors[each], 1e-12))
    if reaction == OBEYS and heads.error(form, clear) <= max(errors[OBEYS], 1e-12):
        reaction = IGNORES  # under a causal mask, padding on the right shows only at the padded queries
    if errors[reaction] <= COARSE:
        if reaction == OBEYS and (shallow := shallow_fill(cut)):
            return Answer(stage, site, DEVIATES, shallow)
        unchanged = heads.by(form, clear)
        if reaction == IGNORES and unchanged is not None and difference(unchanged, heads.merged) > COARSE:
            reaction = ON_QUERIES
        return Answer(stage, site, reaction, picture=picture)
    for deviation in _deviations(form, lambda form: error(form, bias), known):
        if error(changed(form, [deviation]), bias) <= COARSE:
            known[site] = deviation
            return Answer(stage, site, DEVIATES, deviation, picture)
    return Answer(stage, site, UNKNOWN)


def _deviations(
    form: Attention, error: Callable[[Attention], float], known: dict[str, Deviation]
) -> Iterator[Deviation]:
    yield from list(known.values())
    yield from ways(PLACEMENT, JOINED, scores.MASK_LATE)
    yield from weak_fills(form, error)

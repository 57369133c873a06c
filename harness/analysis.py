"""Everything that can be learnt about a borrowed module before the clauses run. Read this file first."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from .calling.calls import Uncallable
from .calling.halves import with_halves_joined
from .calling.hints import Hints, stated_pad_ids
from .core.causes import Finding
from .core.evidence import Evidence
from .core.usage import Usage
from .laws.behaviour import random_picks
from .laws.depth import confirm_depth
from .laws.usage.prepare import prepared
from .reading.conditions.run import stress
from .reading.crashes import is_deliberate
from .reading.masks.causality import causality
from .reading.masks.read import Masks, read_masks
from .reading.observations import is_worth_probing, observations
from .reading.sizes import lengths_to_try, size_faults, takes_any_length
from .reading.wiring.choice import best_reading
from .reading.wiring.reading import Reading
from .tracing.borrow import Borrowed


@dataclass(frozen=True)
class Analysis:
    borrowed: Borrowed
    hints: Hints
    reading: Reading
    findings: tuple[Finding, ...]
    masks: Masks | None = None  # None if it is nothing that could be probed
    any_length: bool = False
    longest: int = 0  # of the inputs that were tried
    causal: bool = False
    usage: Usage = Usage()
    evidence: tuple[Evidence, ...] = ()


def understood(borrowed: Borrowed, hints: Hints, progress: Callable[[str], object] = lambda step: None) -> Analysis:
    """How it is called, what it computes and what its masks mean. `check` and `compare` both begin with that."""
    progress("finding a call and reading the parts")
    borrowed.randomise(0)
    hints = prepared(borrowed, with_halves_joined(borrowed.module, hints))
    reading = _reading(borrowed, hints)
    picks = tuple(random_picks(reading.whole))
    if picks or not is_worth_probing(reading):
        confirm_depth(borrowed, reading.convention, [])
        return Analysis(borrowed, hints, reading, picks or tuple(reading.findings))

    progress("probing the masks")
    masks = read_masks(borrowed, reading, stated_pad_ids(borrowed.module, hints), hints.heads)
    reading = replace(reading, convention=masks.convention)
    any_length = takes_any_length(borrowed, reading.convention)
    confirm_depth(borrowed, reading.convention, lengths_to_try(borrowed, 0) if any_length else [])
    return Analysis(borrowed, hints, reading, (*reading.findings, *masks.findings), masks, any_length=any_length)


def analyse(borrowed: Borrowed, hints: Hints, progress: Callable[[str], object] = lambda step: None) -> Analysis:
    first = understood(borrowed, hints, progress)
    hints, reading, masks, any_length = first.hints, first.reading, first.masks, first.any_length
    if masks is None:
        return first
    seen = [*masks.findings, *causality(borrowed, reading, masks), *observations(borrowed, reading, hints)]
    seen += size_faults(borrowed, reading, any_length)

    progress("trying other modes, other sizes and a long input")
    stressed = stress(borrowed, reading, masks, any_length, [*reading.findings, *seen])

    findings = (*stressed.reading.findings, *seen, *stressed.findings)
    return Analysis(
        borrowed,
        hints,
        stressed.reading,
        findings,
        masks,
        any_length=any_length,
        longest=stressed.longest,
        causal=stressed.causal,
        evidence=(Evidence(not_exercised=stressed.not_exercised),),
    )


def _reading(borrowed: Borrowed, hints: Hints) -> Reading:
    try:
        return best_reading(borrowed, hints)
    except Uncallable as failure:
        if not is_deliberate(failure.error):
            raise
    borrowed.pretend_own_dtypes()  # what it refused may have been our float64
    return best_reading(borrowed, hints)

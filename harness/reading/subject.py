"""A call, behind the interface that draws cases under every mask that the module takes."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from ..calling.convention import Convention
from ..core.case import SITES, Case
from ..core.gradients import gradients_of
from ..core.subject import Subject
from ..tracing.borrow import Borrowed
from ..tracing.ops import Widen, invoke_users_code
from ..tracing.trace import Call
from .masks.read import Masks
from .parts.attention.mask import is_causal
from .wiring.reading import Reading


def widened(call: Call) -> Call:
    def run(case: Case) -> Tensor:
        with Widen():
            return call(case)

    return run


def widened_gradients(output: Tensor, leaves: list[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """A hand-written backward is the user's code too: it may cast, and it may raise."""
    with Widen():
        gradients: list[Tensor | None] = invoke_users_code(gradients_of, output, leaves, upstream)
    return gradients


def layers_subject(borrowed: Borrowed, reading: Reading, masks: Masks) -> Subject:
    """The attention, layer or stacks."""
    kind = reading.wiring.kind if reading.wiring else None
    subject = _subject(borrowed, reading, masks, kind or "", reading.body(masks.convention), reading.widths)
    return replace(subject, padded=()) if reading.convolutions else subject


def model_subject(borrowed: Borrowed, reading: Reading, masks: Masks, stated_pad_ids: list[int]) -> Subject:
    convention = masks.convention
    subject = _subject(borrowed, reading, masks, "model", convention, dict(convention.widths))
    usable = (each for each in stated_pad_ids if all(each < convention.widths[s] for s in convention.tokens))
    subject.pad_id = convention.pad_ids.get("memory" if "memory" in convention.widths else "x", next(usable, None))
    subject.vectors = tuple(stream for stream in convention.widths if stream not in convention.tokens)
    return subject


def module_subject(borrowed: Borrowed, convention: Convention) -> Subject:
    """The whole of a module that takes vectors, as a black box."""
    subject = Subject(borrowed.module, "module", widened(convention), dict(convention.widths), sizes=convention.sizes)
    return replace(subject, exempt=(*borrowed.parameters,), differentiate=widened_gradients)


def knows_places(reading: Reading) -> bool:
    """Whether the layers can tell where a key stands, or may be able to."""
    return not reading.is_whole or any(
        {"positions", "window", "windows"} & part.found.facts.keys() for part in reading.parts
    )


def padded_streams(masks: Masks, streams: Iterable[str]) -> tuple[str, ...]:
    return tuple(stream for stream in streams if any(SITES[site][1] == stream for site in masks.padded))


def _subject(
    borrowed: Borrowed, reading: Reading, masks: Masks, kind: str, call: Call, widths: dict[str, int]
) -> Subject:
    own = [part for part in reading.attentions if kind == "attention" or "x" in part.sources[1][0].streams]
    return Subject(
        borrowed.module,
        kind,
        widened(call),
        widths,
        padded=padded_streams(masks, widths),
        paired=tuple(site for site in SITES if site in masks.paired and not reading.convolutions),
        sides=("right",) if knows_places(reading) else masks.sides,  # a gap would move the words after it
        causal=bool(own) and all(map(is_causal, own)),
        sizes=masks.convention.sizes,
        exempt=(*borrowed.frozen,),
        differentiate=widened_gradients,
    )

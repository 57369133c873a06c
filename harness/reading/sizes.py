"""Which sizes a module takes: a batch of one, a single position, keys of another length, and how long an input."""

from collections.abc import Iterator
from dataclasses import replace
from traceback import walk_tb

import torch

from ..calling.calls import runs_at
from ..calling.convention import UNBATCHED, Convention
from ..calling.hints import stated
from ..calling.search import distinct_sizes
from ..core.case import Sizes
from ..core.causes import Cause, Finding
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, Widen, describe, place_of
from ..tracing.trace import traced
from .crashes import failure, is_deliberate, own_mistake, seen_at
from .masks.read import causal_sites
from .parts.part import Sort
from .wiring.reading import Reading

LONGEST = 521  # a prime past 512, so that it is no other size

EQUAL_LENGTHS = Cause(
    "attention.equal-lengths",
    "It crashes when queries and keys differ in length.",
    "Cross-attention should take keys of any length.",
    "Reshape keys and values with their own length.",
    local=True,
)
ONE_ROW = Cause(
    "call.batch-of-one",
    "It {crashes, or loses an axis,} on a batch of one row.",
    "Any batch size should work.",
    "Give `squeeze` its axis, and take the batch size from the input.",
    explains=("call.length-of-one",),
)
ONE_POSITION = Cause(
    "call.length-of-one",
    "It {crashes, or loses an axis,} on an input of length 1.",
    "Any length should work, and generation begins with a single position.",
    "Give `squeeze` its axis, and take the length from the input.",
    local=True,
)


def takes_any_length(borrowed: Borrowed, convention: Convention) -> bool:
    sizes = convention.sizes
    return not convention.is_size_bound and runs_at(borrowed, convention, Sizes(sizes.batch, *[sizes.length - 1] * 2))


def size_faults(borrowed: Borrowed, reading: Reading, any_length: bool) -> Iterator[Finding]:
    convention, sizes = reading.convention, reading.convention.sizes
    if convention.is_size_bound:
        return
    if convention.layout != UNBATCHED and runs_at(borrowed, convention, replace(sizes, batch=sizes.batch + 1)):
        yield from _at_one(borrowed, convention, ONE_ROW, replace(sizes, batch=1))
    if any_length and reading.attentions and convention.layout != UNBATCHED:
        yield from _at_one(
            borrowed, convention, ONE_POSITION, Sizes(sizes.batch, 1, sizes.memory_length if _untied(convention) else 1)
        )
    elif not any_length and not convention.shapes:
        yield from own_mistake(borrowed, convention, convention.case(0, distinct_sizes(convention.widths["x"])))
    causal = reading.kind == "attention" and causal_sites(reading)
    if "memory" in convention.widths and not _untied(convention) and not causal and reading.is_whole:
        crosses = {part.path for part in reading.parts if part.sort is Sort.CROSS} - {""}
        shorter = sizes.length - 1
        if any_length:
            yield from _unequal(borrowed, convention, replace(sizes, length=shorter), None)
        elif reading.kind == "model":  # its target has one length, but its encoder may take any source
            yield from _unequal(borrowed, convention, replace(sizes, memory_length=shorter), crosses)


def lengths_to_try(borrowed: Borrowed, least: int) -> list[int]:
    """The limit, then what the module states or holds, longest first."""
    held = [size for each in (*borrowed.module.parameters(), *borrowed.module.buffers()) for size in each.shape]
    known = {size - by for size in (*held, *(value for _, value in stated(borrowed.module))) for by in (0, 2)}
    return sorted({LONGEST, 256, 128, 64, 32, 16, *(size for size in known if least < size < LONGEST)}, reverse=True)


def _untied(convention: Convention) -> bool:
    return convention.sizes.length != convention.sizes.memory_length


def _at_one(borrowed: Borrowed, convention: Convention, cause: Cause, sizes: Sizes) -> Iterator[Finding]:
    case, ranks = convention.case(0, sizes), []
    shapes = " and ".join(str(list(x.shape)) for x in case.inputs.values())
    try:
        for each in convention.case(), case:
            borrowed.reset()
            with Widen(), torch.no_grad():
                ranks.append(list(convention.main_output(each).shape))
    except REFUSALS as error:
        if not is_deliberate(error):
            yield seen_at(sizes, cause.seen("crashes", f"Observed on {shapes}: {describe(error)}", [place_of(error)]))
        return
    if len(ranks[1]) < len(ranks[0]):
        squeezes = [node.place for node in traced(borrowed, convention, case).nodes if node.op == "squeeze"]
        evidence = f"Observed: {shapes} gives the shape {ranks[1]}."
        yield seen_at(sizes, cause.seen("loses an axis of its output", evidence, squeezes[-1:]))


def _unequal(borrowed: Borrowed, convention: Convention, sizes: Sizes, inside: set[str] | None) -> Iterator[Finding]:
    """With `inside`, only a crash in one of those submodules counts."""
    case = convention.case(0, sizes)
    if failed := failure(borrowed, convention, case):
        error = failed[0]
        callers = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
        if inside is None or any(borrowed.paths.get(id(each)) in inside for each in callers):
            shapes = " and ".join(str(list(x.shape)) for x in case.inputs.values())
            yield seen_at(sizes, EQUAL_LENGTHS.seen("", f"Observed on {shapes}: {describe(error)}", [place_of(error)]))

"""Find the calls that make the fullest use of a module."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..core.case import Sizes
from ..tracing.borrow import Borrowed, calm
from ..tracing.graph import ancestors
from ..tracing.ops import REFUSALS, Widen
from ..tracing.trace import Trace, traced
from .convention import BATCH_FIRST, SEQUENCE_FIRST, UNBATCHED, Convention
from .hints import Hints, stated_pad_ids
from .recorded import recorded_calls
from .search import SIDE_INPUT, Search
from .tokens import compared_ids, lookup

MOST_OUTPUTS = 6


class Uncallable(Exception):
    def __init__(self, error: BaseException, likeliest: Convention | None = None) -> None:
        self.error, self.likeliest = error, likeliest


def find_calls(borrowed: Borrowed, hints: Hints) -> Iterator[list[Convention]]:
    """Of the calls that run, those that use the most parameters and inputs; then, if asked, stranger ones."""
    if hints.recorded:
        if not (calls := recorded_calls(borrowed, hints.recorded)):
            raise Uncallable(ValueError("no axis of its input could be found to hold the rows"))
        yield calls
        return

    def run(convention: Convention) -> Tensor:
        borrowed.reset()
        return convention(convention.case())

    search = Search(borrowed.module, hints, run)
    stated = stated_pad_ids(borrowed.module, hints)
    found: list[Convention] = []
    best, any_found = (0, -1, 0, 0), False
    for running, is_late in search.rounds():
        ranked: dict[tuple[int, int, int, int], list[Convention]] = {}
        for convention in running:
            with contextlib.suppress(*REFUSALS):
                convention = _with_own_length(borrowed, convention)
                trace = traced(borrowed, convention, convention.case())
                convention, trace = _with_fullest_output(borrowed, convention, trace)
                if "x" in convention.tokens and convention.sizes.length - 1 in trace.output.value.shape[:-1]:
                    convention = replace(convention, drops_last=True)
                    trace = traced(borrowed, convention, convention.case())
                # A call that takes one batch size only has probably taken a fixed length for it.
                other = replace(convention, sizes=replace(convention.sizes, batch=convention.sizes.batch + 1))
                if rank := _rank(convention, trace):
                    borrowed.reset()
                    ranked.setdefault((runs(run, other), *rank), []).append(_with_vocabulary(convention, trace, stated))
        top = max(ranked, default=best)
        if top[:2] > best[:2]:
            found, best = ranked[top], top
        elif top > best and ranked[top][0].tokens:  # ids that were made up may be a second input, or only positions
            found, best = ranked[top] + found, top
        # Idle parameters, too, may be waiting for a second input of another width or of equal length.
        any_batch, used, streams, _ = best
        if any_batch and (is_late or streams > 1 or (used == len(borrowed.parameters) and not makes_up_ids(found[0]))):
            yield found
            found, best, any_found = [], (0, -1, 0, 0), True
    if found:
        yield found
    elif not any_found:
        raise Uncallable(*search.furthest[1:])


def makes_up_ids(convention: Convention) -> bool:
    return bool(convention.tokens) and convention.makes_up_tensors


def _with_fullest_output(borrowed: Borrowed, convention: Convention, trace: Trace) -> tuple[Convention, Trace]:
    """A module may return what it computed on the way before its result."""
    touched = {id(node.parameter) for node in trace.nodes if node.parameter is not None}
    best = convention, trace
    with contextlib.suppress(*REFUSALS):  # it returns no more tensors
        for pick in range(1, MOST_OUTPUTS):
            if 2 * len(_used(best[1])) >= len(touched):
                break
            other = replace(convention, pick=pick)
            best = max(best, (other, traced(borrowed, other, other.case())), key=lambda each: len(_used(each[1])))
    return best


def _used(trace: Trace) -> set[int]:
    return {id(node.parameter) for node in ancestors([trace.output]) if node.parameter is not None}


def _with_own_length(borrowed: Borrowed, convention: Convention) -> Convention:
    """An image has as many positions as its first attention has keys."""
    for stream in convention.shapes:
        nodes = traced(borrowed, convention, convention.case()).nodes
        scores = next(node for node in nodes if node.op == "softmax" and stream in node.streams)
        convention = convention.at_length(stream, scores.value.shape[-1])
    return convention


def _with_vocabulary(convention: Convention, trace: Trace, stated: list[int]) -> Convention:
    lookups = {stream: node for stream in convention.tokens if (node := lookup(trace, stream))}
    sizes = {stream: len(next(p for p in node.parents if p.weighty).value) for stream, node in lookups.items()}
    special = [each for stream in lookups for each in compared_ids(trace, stream)] + stated
    known = replace(convention, widths={**convention.widths, **sizes}, special=tuple(dict.fromkeys(special)))
    return replace(known, returns=_output_layout(convention))


def _output_layout(convention: Convention) -> str:
    """It is noted now, since the shape no longer tells where sizes coincide."""
    batch, length = convention.sizes.batch, convention.sizes.length
    with Widen(), torch.no_grad():
        shape = convention.main_output(convention.case()).shape
    layouts = {(batch, length): BATCH_FIRST, (length, batch): SEQUENCE_FIRST, (length,): UNBATCHED}
    return layouts.get(tuple(shape[:-1]), "") if convention.layout != UNBATCHED else ""


def _rank(convention: Convention, trace: Trace) -> tuple[int, int, int] | None:
    """None for a call that puts an input where the module may do without one, and to no effect."""
    idle = [name for name, stream in convention.streams.items() if stream not in trace.output.streams]
    if len(convention.widths) > 1 and any(SIDE_INPUT.search(name) or not convention.is_required(name) for name in idle):
        return None
    return len(_used(trace)), len(trace.output.streams), len(convention.streams)


def materialised(module: nn.Module, hints: Hints) -> nn.Module:
    """The module, or a copy where it cannot be borrowed: one that can take gradients, or has had its first call."""
    if any(not nn.parameter.is_lazy(each) and each.is_inference() for each in module.parameters()):
        with torch.inference_mode(False):
            return copy.deepcopy(module)

    def lazy(candidate: nn.Module) -> int:
        return sum(map(nn.parameter.is_lazy, candidate.parameters()))

    if not lazy(module):
        return module
    copies: list[nn.Module] = []

    def fresh(*args: Any, **kwargs: Any) -> Any:
        candidate = copy.deepcopy(module).double().eval()
        result = hints.call(candidate, *args, **kwargs) if hints.call else candidate(*args, **kwargs)
        copies.append(candidate)
        return result

    with calm():
        search = Search(module, hints, lambda convention: convention(convention.case()))
        search.function = fresh
        running = next((running for running, _ in search.rounds() if running), None)
        if running is None:
            raise Uncallable(search.furthest[1])
        copies.clear()
        for convention in sorted(running, key=lambda convention: -len(convention.streams)):
            runs(convention, convention.case())
    return min(copies, key=lazy)


def runs(call: Callable[..., Any], *args: Any) -> bool:
    try:
        with Widen(), torch.no_grad():
            call(*args)
    except REFUSALS:
        return False
    return True


def runs_at(borrowed: Borrowed, convention: Convention, sizes: Sizes) -> bool:
    borrowed.reset()
    return runs(convention, convention.case(0, sizes))

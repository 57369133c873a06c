"""A rotary function or table on its own. A function that takes its table is given one in each usual layout."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...calling.hints import likely_widths
from ...calling.tables import AXES, SPREADS, angles
from ...core.case import Case
from ...core.measured import Measured
from ...core.subject import Subject
from ...tracing.borrow import Borrowed
from ...tracing.graph import between, piece
from ...tracing.ops import REFUSALS, leaves
from ...tracing.origins import Origins, origins_of
from ...tracing.trace import traced
from ..measures import dense
from ..parts.attention import rotary_causes
from ..parts.attention.rotary import read_rotary
from ..parts.part import Unknown, line_of
from .calls import Alone, Choices, argument_lists, results_of

BATCH, HEADS, LENGTH = 2, 3, 7
LAYOUTS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {  # to it, and back
    "[batch, head, position, feature]": (lambda x: x, lambda x: x),
    "[batch, position, head, feature]": (lambda x: x.transpose(1, 2), lambda x: x.transpose(1, 2)),
    "[batch, position, feature]": (lambda x: x.flatten(0, 1), lambda x: x.unflatten(0, (BATCH, HEADS))),
}
VECTORS = object()  # stands for the queries or the keys
NAMED_SO = re.compile("rot|rope|freqs", re.I).search


@dataclass(frozen=True)
class Attempt:
    layout: str
    width: int
    arguments: dict[str, Any]


def read_rotary_alone(borrowed: Borrowed) -> Alone | None:
    """A fault is named only if no way of calling it gives a sound rotation."""
    found = []
    for attempt in _attempts(borrowed):
        with contextlib.suppress(*REFUSALS, Unknown):
            if alone := _read(borrowed, attempt):
                faults = [each.cause for each in alone.findings if each.severity == "fault"]
                if not faults:
                    return alone
                found.append((faults[0] in (rotary_causes.AXIS, rotary_causes.TABLE_LAYOUT), alone))
    return min(found, key=lambda each: each[0], default=(False, None))[1]


def _attempts(borrowed: Borrowed) -> Iterator[Attempt]:
    tried = set()
    for width in dict.fromkeys(size * by for size in likely_widths(borrowed.module)[:3] for by in (1, 2)):
        for table in (
            axes(spread(angles(LENGTH, width)))
            for spread in SPREADS
            for axes in AXES
            if width % 2 == 0 and width <= 512
        ):
            choices: Choices = {
                "^_?(freqs_)?cos": [table.cos()],
                "^_?(freqs_)?sin": [table.sin()],
                "cis|freq|complex|angle|rope|emb$": [torch.polar(torch.ones_like(table), table), table],
                "start|offset": [0],
                "len|end$|^n$|max": [LENGTH],
                "pos": [torch.arange(LENGTH), torch.arange(LENGTH)[None], table],
                "dim|^d(_|$)|size": [width],
                "base|theta": [10_000.0],
                "device": ["cpu"],
                "": [VECTORS],
            }
            for arguments in argument_lists(borrowed.module, choices):
                if (key := (width, str(arguments))) not in tried:
                    tried.add(key)
                    yield from (Attempt(layout, width, arguments) for layout in LAYOUTS)


def _turned(borrowed: Borrowed, attempt: Attempt, case: Case) -> Tensor:
    """The queries and the keys that it makes of the same vectors, stacked."""
    to, back = LAYOUTS[attempt.layout]
    x = case.x.view(BATCH, HEADS, LENGTH, -1)
    arguments = {name: to(x).contiguous() * 1 if each is VECTORS else each for name, each in attempt.arguments.items()}
    results = results_of(borrowed.module, arguments)
    is_handed_one = any(each.is_floating_point() or each.is_complex() for each in leaves(attempt.arguments))
    if not is_handed_one and (turns := _table(borrowed, results)):  # or our own table would be praised or blamed
        return torch.stack([turns(x)] * 2)
    return torch.stack([back(each) for each in (results[0], results[-1] if len(results) == 2 else results[0])])


def _table(borrowed: Borrowed, results: list[Tensor]) -> Callable[[Tensor], Tensor] | None:
    """If the results are cosines and sines, complex numbers or angles: the rotation that they are meant for."""
    if any(each.requires_grad for each in results) or results[0].numel() % results[0].shape[-1]:
        return None
    first, second = (each.reshape(-1, each.shape[-1])[:LENGTH] for each in (results[0], results[-1]))
    if len(results) == 2:
        turns = torch.complex(*((first, second) if first[0].sum() > second[0].sum() else (second, first)))
    elif first.is_complex():
        turns = first
    elif NAMED_SO(f"{type(borrowed.module).__name__} {borrowed.module.forward.__name__}") and not first[0].any():
        turns = torch.polar(torch.ones_like(first), first)
    else:
        return None
    for kept in turns[:, : turns.shape[1] // 2], turns[:, ::2]:
        if any(torch.equal(spread(kept), turns) for spread in SPREADS):
            return partial(_in_halves, kept)
    return partial(_in_halves, turns)


def _in_halves(turns: Tensor, x: Tensor) -> Tensor:
    first, second = x[..., : turns.shape[1]], x[..., turns.shape[1] : 2 * turns.shape[1]]
    return torch.cat([first * turns.real - second * turns.imag, first * turns.imag + second * turns.real], -1)


def _read(borrowed: Borrowed, attempt: Attempt) -> Alone | None:
    case = Case({"x": torch.randn(BATCH * HEADS, LENGTH, attempt.width)})
    trace = traced(borrowed, partial(_turned, borrowed, attempt), case)
    start, shape = trace.inputs["x"], trace.output.value.shape
    origins = origins_of(piece([start], [trace.output]).flat, start.size)
    if origins is None or not origins.mixes or shape[:4] != (2, BATCH, HEADS, LENGTH):
        return None
    index, factor = origins.index.view(*shape, 2), origins.factor.view(*shape, 2)
    own_place = torch.arange(BATCH * HEADS * LENGTH).view(BATCH, HEADS, LENGTH, 1, 1)
    if bool(((index // attempt.width != own_place) & (index >= 0)).any()):
        return None
    queries, keys = (
        Origins(own.remainder(attempt.width).masked_fill(own < 0, -1), by)
        for own, by in zip(index, factor, strict=True)
    )
    nodes = [node for node in between([start], [trace.output]) if node.place.file] or trace.nodes
    if not any(torch.not_equal(each.factor, each.factor[:1, :1, :1]).any() for each in (queries, keys)):
        return None  # the same everywhere, as a helper that swaps halves is
    found = read_rotary(queries, keys, nodes, crosses=False).found
    findings = tuple(
        each.cause.seen(each.detail, each.evidence, [line_of(each.cause, nodes, "")]) for each in found.deviations
    )
    measured = Measured("it", (0,), (0,), (), None, (dense(queries), dense(keys)))
    subject = Subject(borrowed.module, "rotary", lambda case: case.x, {"x": attempt.width}, measured=(measured,))
    return Alone(subject, findings, (attempt.layout, *found.facts.values()))

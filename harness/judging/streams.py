"""Judge a layer over two streams: each alone by its formula, and their meeting by laws."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..calling.example import example_of
from ..calling.streams import with_an_empty_stream
from ..core.causes import OTHER_DESIGN, UNCALLABLE, design, one_per_cause
from ..reading.layers import Layer
from ..reports.report import Report
from ..tracing.borrow import borrow
from ..tracing.depth import diverted
from ..tracing.ops import REFUSALS, defined_at, leaves
from .failures import CRASH
from .given import given_subject
from .layers import worst_of
from .verdict import judge_given, unread

JOINT = design("attention.joint", "Two streams meet in one attention.")
ORDERED = {"positions", "causal", "window", "windows"}  # topics of a design that tells positions apart


def judge_streams(name: str, layer: Layer, read: Callable[[tuple[Any, Any]], Report]) -> Report:
    """`read` checks the layer under one call. A stream that it does not return only lends its keys and values."""
    streams, call, places = layer.streams, layer.call, [defined_at(layer.module)]
    unknown = unread(name, [OTHER_DESIGN.seen("a way of its own to join two streams", "", places)])
    if not streams:
        return unknown
    with diverted([layer.module], with_an_empty_stream):
        reports = [read(each.alone(layer.module, call)) for each in streams[: 1 + layer.returns_both]]
    if any(each.cause in (CRASH, UNCALLABLE) for report in reports for each in report.findings):
        return unknown  # it was never meant for a stream without positions
    if all(reports):
        pairs = zip(streams, reports * 2, strict=False)
        unordered = [each.own for each, report in pairs if ORDERED.isdisjoint(report.design)]
        try:
            reports.append(_meeting(name, layer, unordered))
        except REFUSALS:
            reports.append(unknown)
    findings = one_per_cause([*(each for report in reports for each in report.findings), JOINT.seen("", "", places)])
    said = {topic: each for report in reports[::-1] for topic, each in report.design.items()}
    clauses = worst_of([each.clauses for each in reports])
    return replace(reports[0], findings=findings, clauses=clauses, design=said | {"streams": "joint attention"})


def _meeting(name: str, layer: Layer, unordered: list[Tensor]) -> Report:
    with borrow(layer.module) as borrowed:
        borrowed.randomise(0)
        call = layer.streams[0].without_positions(layer.call)
        example = example_of(borrowed, borrowed.module, call)
        names = {id(copy): own for own, copy in example.tensors.items()}
        names = {id(x): names[id(copy)] for x, copy in zip(leaves(call), leaves(example.given), strict=True)}
        joined = {names[id(each.own)]: any(each.own is x for x in unordered) for each in layer.streams}
        subject = replace(given_subject(borrowed, example, []), joined=joined, arguments={}, options={})
        return judge_given(name, borrowed, subject, lambda step: None)

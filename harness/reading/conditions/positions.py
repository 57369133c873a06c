"""Hold a positional encoding to its table under each condition."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...core.case import Case, Condition
from ...core.causes import OTHER_DESIGN, Finding
from ...core.subject import Subject
from ...tracing.borrow import Borrowed
from ...tracing.trace import traced
from ..leaks import steadily
from ..subject import widened
from ..wiring.encodings import Encoding
from .conditions import departs, try_under

TOLERANCE = 1e-3  # a float32 table is off by 1e-4 at 500 positions


def stress_positions(borrowed: Borrowed, encoding: Encoding, conditions: list[Condition]) -> Iterator[Finding]:
    positions = encoding.positions
    if any(each.severity != "variant" for each in encoding.findings):
        return
    call = widened(lambda case: encoding.call(case).expand_as(case.x))
    subject = Subject(borrowed.module, "positional", call, {"x": encoding.width})
    for condition in conditions:
        quiet = subject.case(2, condition.sizes).map_inputs(lambda x: x / max(abs(positions.scale), 1) / 4)
        outcome = try_under(borrowed, subject, partial(_expected, borrowed, encoding), condition, quiet)
        if outcome.error > TOLERANCE + 4 * positions.rounding and not (outcome.raised or outcome.is_random):
            is_stretched = any(node.op == "interpolate" for node in traced(borrowed, encoding.call, quiet).nodes)
            stretched = OTHER_DESIGN.seen("a table of positions that is stretched to each length")
            finding = stretched if is_stretched else departs(outcome, "the positions")
            yield replace(finding, places=[positions.place], stages=["positions"], condition=condition)
            return


def _expected(borrowed: Borrowed, encoding: Encoding, case: Case) -> Tensor:
    """The further rows of a learned table are known from nowhere else, but they must all differ."""
    positions, length = encoding.positions, case.sizes.length
    table = positions.fit.form(length, encoding.width) if positions.fit else positions.table[0, :length]
    if len(table) < length:
        added = steadily(borrowed, encoding.call, case.map_inputs(torch.zeros_like))[0]
        table = torch.cat([table, added[len(table) :]])
    if positions.learned and len(table.unique(dim=0)) < length:
        return torch.full_like(case.x, torch.nan)
    return table.expand_as(case.x) if positions.returns_table else case.x * positions.scale + table

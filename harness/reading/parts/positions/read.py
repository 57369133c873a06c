"""Explain a positional encoding: what it does to the words, and which table it adds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....core.causes import NOTHING_KNOWN, UNEXPLAINED, UNREADABLE, Finding, Place
from ....core.compare import COARSE, difference
from ....core.formula import Sinusoid
from ....tracing.graph import ancestors
from ....tracing.trace import Trace
from ..fit import Fit, best, confirmed
from ..part import Deviation
from . import causes
from .tables import table_error, table_fits

ON_ZEROS = "Observed on words of zeros."
NO_ENCODING = Deviation(UNREADABLE, NOTHING_KNOWN)
ONE_VECTOR = Deviation(UNREADABLE, "it adds the same vector at every position")


@dataclass(frozen=True)
class Positions:
    table: Tensor  # [batch, length, width]: what it adds
    scale: float  # on the words
    returns_table: bool
    place: Place
    rounding: float  # of a table that is stored in half precision
    fit: Fit[Sinusoid] | None = None
    learned: bool = False
    deviations: tuple[Deviation, ...] = ()

    @property
    def findings(self) -> list[Finding]:
        expected = (self.fit.intended if self.fit else Sinusoid())(*self.table.shape[1:])
        picture = None if self.learned or not self.table.any() else (expected, self.table[0])
        return [
            each.cause.seen(each.detail)
            if each.cause.blocks
            else replace(each.cause.seen(each.detail, each.evidence, [self.place], "positions"), picture=picture)
            for each in self.deviations
        ]

    @property
    def adds_one_vector(self) -> bool:
        return self.deviations == (ONE_VECTOR,)

    def having(self, *deviations: Deviation) -> "Positions":
        return replace(self, deviations=self.deviations + deviations)


def read_positions(silent: Trace, spoken: Trace, due_in: str | None, rounding: float, on_a_grid: bool) -> Positions:
    """From two traces of the encoding alone: on zeros, and on random words. `due_in` is where positions are needed.

    Patches `on_a_grid` have no one formula, so any table with distinct rows will do.
    """
    x = spoken.case.x
    table = silent.output.value.expand_as(x)
    words = spoken.output.value - table
    scale = float((words * x).sum() / x.square().sum())
    joins = [n for n in spoken.nodes if n.streams and any(p.value.ndim and not p.streams for p in n.parents)]
    place = next((n.place for n in reversed(ancestors([spoken.output]) + joins) if n.place.file), Place())
    positions = Positions(table, scale, not spoken.output.streams, place, rounding)
    if (words - scale * x).abs().max() > COARSE * x.abs().max():
        multiplies = _sinusoid((spoken.output.value / x)[0], rounding)
        evidence = "Confirmed: output / input is the sinusoidal table."
        return positions.having(
            Deviation(causes.COMBINED, "multiplies the words", None, (), evidence) if multiplies else NO_ENCODING
        )
    if table.any():
        positions = _with_table(positions, silent, due_in, on_a_grid)
    elif due_in or any(node.op == "add" for node in joins):
        evidence = "Observed: words of zeros come out as zeros."
        positions = positions.having(Deviation(causes.MISSING, due_in or "the input", None, (), evidence))
    return positions.having(*_judge_scale(positions))


def _sinusoid(table: Tensor, rounding: float) -> Fit[Sinusoid] | None:
    return best((replace(fit, error=max(fit.error - rounding, 0)) for fit in table_fits(table)), 1e-6)


def _judge_scale(positions: Positions) -> Iterator[Deviation]:
    scale, width = positions.scale, positions.table.shape[-1]
    if positions.returns_table or any(each.cause.blocks for each in positions.deviations):
        return
    if abs(scale) < COARSE:
        yield Deviation(causes.COMBINED, "replaces the words", None, (), "Observed: the output ignores the input.")
    elif not any(math.isclose(scale, usual, rel_tol=1e-2) for usual in (1, width**0.5)):
        cause = causes.INPUT_SCALE if math.isclose(scale, width, rel_tol=1e-2) else causes.OTHER_SCALE
        yield Deviation(
            cause, f"{scale:.4g}", {}, (), "Confirmed: the output is that multiple of the input, plus any table."
        )


def _with_table(positions: Positions, silent: Trace, due_in: str | None, on_a_grid: bool) -> Positions:
    added, history = positions.table, ancestors([silent.output])
    by_place = difference(added, added[:, :1].expand_as(added)) > COARSE
    by_row = difference(added, added[:1].expand_as(added)) > COARSE
    if by_row and by_place:
        return positions.having(_judge_lookups(silent, added))
    table, width = added[:, 0] if by_row else added[0], added.shape[-1]
    stored = [node.value.reshape(-1, width) for node in history if node.value.shape[-1:] == (width,)]
    flat = any(len(each) > added[..., 0].numel() and len(each.unique(dim=0)) == 1 for each in stored)
    learned = any(node.parameter is not None for node in history) and not 0.999 < float(table.abs().max()) <= 1
    fit = None if learned else _sinusoid(table, positions.rounding)
    is_drawn = bool(due_in) and not fit and _is_noise(table)
    if (on_a_grid or is_drawn) and not (fit and not fit.deviations) and len(table.unique(dim=0)) == len(table):
        fit, learned = None, True
    if not (by_row or by_place or (flat and fit)):
        evidence = "Observed: on words of zeros, every position comes out the same."
        is_encoding = due_in or table_error(Sinusoid(), table[:1]) < COARSE
        return positions.having(Deviation(causes.CONSTANT, evidence=evidence) if is_encoding else ONE_VECTOR)
    positions = replace(positions, fit=fit, learned=learned)
    if learned and positions.returns_table and not due_in:
        positions = positions.having(
            Deviation(UNREADABLE, "it may be a learned positional table, or any other embedding")
        )
    if by_row:
        evidence = "Observed: on words of zeros, the output changes from row to row and never along a row."
        positions = positions.having(Deviation(causes.BY_ROW, evidence=evidence))
    if fit:
        return positions.having(*(replace(each, evidence=confirmed(fit.error, "the table")) for each in fit.deviations))
    return positions if learned else positions.having(_judge_unknown(table, due_in))


def _is_noise(table: Tensor) -> bool:
    """A table of sines changes little from one position to the next in most columns, however it has gone wrong."""
    steps = table.diff(dim=0).abs().mean(0)
    return len(table) > 2 and bool(steps.quantile(0.1) > 0.3 * table.std()) and not 0.9 < float(table.abs().max()) <= 1


def _judge_lookups(silent: Trace, added: Tensor) -> Deviation:
    """What is added differs from row to row and from place to place, so it depends on the words."""
    live = [node for node in ancestors([silent.output]) if node.op == "embedding"]
    words = {node.args[1] for node in silent.nodes if node.op == "embedding" and node not in live}
    by_id = [node for node in live if len(node.args[0].value.unique()) > max(added.shape[:2])]
    if any(node.args[1] in words for node in by_id):
        return Deviation(UNREADABLE, "the words are looked up twice, so positions were not checked")
    if by_id:
        evidence = "Observed: the index holds more values than there are places."
        return Deviation(causes.NUMBERING, "by their ids", None, (), evidence)
    return Deviation(UNEXPLAINED, "The positions differ from row to row", None, (), ON_ZEROS)


def _judge_unknown(table: Tensor, due_in: str | None) -> Deviation:
    distances = torch.cdist(table, Sinusoid()(1024, table.shape[-1]), compute_mode="donot_use_mm_for_euclid_dist")
    if bool((distances.amin(1) < 1e-3).all()):
        rows = ", ".join(map(str, distances.argmin(1).tolist()))
        return Deviation(causes.NUMBERING, rows, None, (), "Confirmed: those rows reproduce it.")
    if due_in or 0.9 < float(table.abs().max()) <= 1:
        return Deviation(UNEXPLAINED, "The positional table differs from the formula", None, (), ON_ZEROS)
    return Deviation(UNREADABLE, "it holds no attention, and what it adds is no sinusoid")

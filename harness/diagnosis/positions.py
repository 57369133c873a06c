"""Explain a positional encoding: what it does to the words, and which table it adds."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core.causes import NOTHING_KNOWN, UNEXPLAINED, UNREADABLE, Cause, Finding, Place
from ..core.compare import COARSE, difference
from ..core.formula import Sinusoid
from ..tracing.trace import Trace, ancestors
from .fit import Fit, best, confirmed
from .tables import table_error, table_fits

BLIND = "Each word should get the row of its own place in the sentence."

BY_ROW = Cause(
    "positions.by-batch-row",
    "Positions are indexed by batch row: all words of a sentence get the same one, so word order is invisible.",
    BLIND,
    "Slice the table along the axis that attention runs on: for [batch, length, width], add `pe[: x.size(1)]`.",
)
CONSTANT = Cause(
    "positions.constant",
    "Every word gets the same row of the table.",
    BLIND,
    "Add a slice of the table, `pe[:length]`.",
)
MISSING = Cause(
    "positions.missing",
    "No positions are added to {}, so attention cannot see word order.",
    BLIND,
    "Add a positional encoding to the embeddings, and use the sum.",
)
COMBINED = Cause(
    "positions.not-added",
    "The table {}.",
    "It should be added to them.",
    "Return x + pe[:length].",
    explains=("parameters.unused", "gradient.detached"),
)
INPUT_SCALE = Cause(
    "positions.input-scale",
    "The words are multiplied by {} before positions are added.",
    "They should be left alone, or multiplied by sqrt(width) once.",
    "Correct the factor.",
)
NUMBERING = Cause(
    "positions.numbering",
    "The words get the table's rows {}.",
    BLIND,
    "Number the words with `torch.arange(length)`.",
)
LEARNED = Cause(
    "positions.learned",
    "The positions are learned, so there is no formula to compare them with.",
    "Each place gets a vector of its own, which is all that is needed.",
    "Nothing to change.",
    "variant",
)


@dataclass
class Positions:
    """Read from two traces of the encoding alone: one on zeros and one on random words."""

    silent: Trace
    spoken: Trace
    expected_in: str | None  # where positions are due, if the module is known to need them
    rounding: float = 0.0  # of a table that is stored in half precision
    findings: list[Finding] = field(default_factory=list)
    fit: Fit[Sinusoid] | None = None
    learned: bool = False

    def __post_init__(self) -> None:
        x = self.spoken.case.x
        self.table = self.silent.output.value.expand_as(x)
        words = self.spoken.output.value - self.table
        self.scale = float((words * x).sum() / x.square().sum())
        self.returns_table = not self.spoken.output.streams
        joins = [n for n in self.spoken.nodes if n.streams and any(p.value.ndim and not p.streams for p in n.parents)]
        self.place = next((n.place for n in reversed(ancestors([self.spoken.output]) + joins) if n.place.file), Place())
        if (words - self.scale * x).abs().max() > COARSE * x.abs().max():
            self._not_a_sum(self.spoken.output.value / x)
        elif not self.table.any():
            self._nothing_added(any(node.op == "add" for node in joins))
        else:
            self._judge_table()
            self._judge_scale()

    def _say(self, cause: Cause, detail: object, evidence: str) -> None:
        finding = cause.seen(detail, evidence, [self.place], "positions")
        expected = self.fit.intended if self.fit else Sinusoid()
        finding.picture = None if self.learned else (expected(*self.table.shape[1:]), self.table[0])
        self.findings.append(finding)

    def _sinusoid(self, table: Tensor) -> Fit[Sinusoid] | None:
        rounded = (replace(fit, error=max(fit.error - self.rounding, 0)) for fit in table_fits(table))
        return best(rounded, 1e-6)

    def _not_a_sum(self, ratio: Tensor) -> None:
        if self._sinusoid(ratio[0]):
            self._say(COMBINED, "multiplies the words", "Confirmed: output / input is the sinusoidal table.")
        else:
            self.findings.append(UNREADABLE.seen(NOTHING_KNOWN))

    def _nothing_added(self, computed: bool) -> None:
        if self.expected_in or computed:
            self._say(MISSING, self.expected_in or "the input", "Observed: words of zeros come out as zeros.")
        else:
            self.findings.append(UNREADABLE.seen(NOTHING_KNOWN))

    def _judge_scale(self) -> None:
        root = self.table.shape[-1] ** 0.5
        if self.returns_table or any(each.cause.blocks for each in self.findings):
            return
        if abs(self.scale) < COARSE:
            self._say(COMBINED, "replaces the words", "Observed: the output does not depend on the input.")
        elif not any(math.isclose(self.scale, usual, rel_tol=1e-2) for usual in (1, root)):
            self._say(
                INPUT_SCALE, f"{self.scale:.4g}", "Confirmed: the output is that multiple of the input, plus the table."
            )

    def _judge_table(self) -> None:
        table, by_place = self.table[0], difference(self.table, self.table[:, :1].expand_as(self.table)) > COARSE
        by_row = difference(self.table, self.table[:1].expand_as(self.table)) > COARSE
        stored = [node for node in ancestors([self.silent.output]) if node.parameter is not None]
        if by_row and by_place:
            self._judge_lookups()
            return
        rows = [
            node.value.reshape(-1, table.shape[1])
            for node in ancestors([self.silent.output])
            if node.value.shape[-1:] == table.shape[1:]
        ]
        flat_table = any(len(each) > self.table[..., 0].numel() and len(each.unique(dim=0)) == 1 for each in rows)
        if not (by_row or by_place or (flat_table and self._sinusoid(table))):
            if self.expected_in or table_error(Sinusoid(), table[:1]) < COARSE:
                self._say(CONSTANT, "", "Observed: on words of zeros, every position comes out the same.")
            else:
                self.findings.append(UNREADABLE.seen(NOTHING_KNOWN))
            return
        table = self.table[:, 0] if by_row else table
        self.fit = self._sinusoid(table)
        self.learned = not self.fit and bool(stored) and not 0.999 < float(table.abs().max()) <= 1
        if self.learned and self.returns_table and not self.expected_in:
            self.findings.append(UNREADABLE.seen("it may be a learned positional table, or any other embedding"))
        if by_row:
            self._say(
                BY_ROW, "", "Observed: on words of zeros, the output changes from row to row and never along a row."
            )
        if self.fit:
            for each in self.fit.deviations:
                self._say(
                    each.cause,
                    each.detail,
                    confirmed(self.fit, "the table"),
                )
        elif not self.learned:
            self._judge_unknown(table)

    def _judge_lookups(self) -> None:
        """What is added differs from row to row and from place to place, so it depends on the words."""
        live = [node for node in ancestors([self.silent.output]) if node.op == "embedding"]
        words = {node.args[1] for node in self.silent.nodes if node.op == "embedding" and node not in live}
        by_id = [node for node in live if len(node.args[0].value.unique()) > max(self.table.shape[:2])]
        if any(node.args[1] in words for node in by_id):
            self.findings.append(UNREADABLE.seen("the words are looked up twice, so positions were not checked"))
        elif by_id:
            self._say(NUMBERING, "by their ids", "Observed: the index holds more values than there are places.")
        else:
            self._say(UNEXPLAINED, "The positions differ from row to row", "Observed on words of zeros.")

    def _judge_unknown(self, table: Tensor) -> None:
        distances = torch.cdist(table, Sinusoid()(1024, table.shape[-1]), compute_mode="donot_use_mm_for_euclid_dist")
        if bool((distances.amin(1) < 1e-3).all()):
            self._say(
                NUMBERING, ", ".join(map(str, distances.argmin(1).tolist())), "Confirmed: those rows reproduce it."
            )
        elif self.expected_in or 0.9 < float(table.abs().max()) <= 1:
            self._say(UNEXPLAINED, "The positional table differs from the formula", "Observed on words of zeros.")
        else:
            self.findings.append(UNREADABLE.seen("it holds no attention, and what it adds is no sinusoid"))

"""Cut a positional encoding out of whatever holds it, and read it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...calling.calls import runs_at
from ...calling.convention import Convention
from ...core.case import Case, Sizes
from ...core.causes import Finding
from ...tracing.borrow import Borrowed
from ...tracing.trace import Call, Trace, traced
from ..parts.cuts import cut
from ..parts.feedforward.cut import FeedForwardCut
from ..parts.positions.causes import NUMBERING
from ..parts.positions.read import Positions, read_positions
from .ends import Front
from .splice import Ends, Point


@dataclass(frozen=True)
class Encoding:
    call: Call
    sizes: Sizes
    width: int
    positions: Positions
    one_length: bool  # whether the module takes no other

    @property
    def adds_positions(self) -> bool:
        """As opposed to scaling the words and nothing more."""
        if any(each.cause.blocks for each in self.findings):
            return False
        return bool(self.positions.table.any()) or any(each.severity == "fault" for each in self.findings)

    @property
    def findings(self) -> list[Finding]:
        """Where one length only is allowed, any distinct rows will do."""
        found = self.positions.findings
        return [
            replace(each, severity="note") if each.cause is NUMBERING and self.one_length else each for each in found
        ]


def in_front(
    borrowed: Borrowed, convention: Convention, whole: Trace, stream: str, front: Front, due_in: str | None
) -> Encoding:
    entries = {stream: Point.of(front.words, whole)} if front.words.op else {}
    ends = Ends(borrowed.paths, entries, Point.of(front.placed, whole))

    def call(case: Case) -> Tensor:
        others = convention.case(0, replace(convention.sizes, batch=len(case.x))).inputs
        return ends.run(convention, Case(others | {stream: case.x}))

    return _read(
        borrowed, convention, stream, call, front.placed.size // whole.case.inputs[stream].shape[:2].numel(), due_in
    )


def alone(
    borrowed: Borrowed, convention: Convention, whole: Trace, front: Front | None, due_in: str | None
) -> Encoding | None:
    """The module as nothing but an encoding, if it can be one."""
    output, sizes = whole.output.value, convention.sizes
    stages = cut(whole, {front.start: "x"} if front else None).stages
    shaped = output.ndim == 3 and len(output) in (1, sizes.batch) and output.shape[1] == sizes.length
    if not shaped or len(convention.widths) > 1 or any(isinstance(stage, FeedForwardCut) for stage in stages):
        return None
    if convention.tokens and front:
        return in_front(borrowed, convention, whole, "x", front, due_in)
    if convention.tokens:
        return _read(
            borrowed, convention, "x", lambda case: convention(convention.case(0, case.sizes)), output.shape[2], due_in
        )
    plain = not stages and output.shape[2] == convention.widths["x"]
    return _read(borrowed, convention, "x", convention, output.shape[2], due_in) if plain else None


def _read(
    borrowed: Borrowed, convention: Convention, stream: str, call: Call, width: int, due_in: str | None
) -> Encoding:
    sizes = replace(convention.sizes, length=convention.sizes.of(stream))
    case = convention.vectors({"x": width}, sizes)
    silent, spoken = (traced(borrowed, call, each) for each in (case.map_inputs(torch.zeros_like), case))
    positions = read_positions(silent, spoken, due_in, borrowed.rounding, stream in convention.shapes)
    misnumbered = any(each.cause is NUMBERING for each in positions.deviations)
    return Encoding(
        call, sizes, width, positions, misnumbered and not runs_at(borrowed, convention, Sizes(sizes.batch, 2, 2))
    )

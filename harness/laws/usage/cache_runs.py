"""Feed a case through a cache, beside what the full pass gives at the same positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.case import Case
from .cache import Protocol, spans
from .listening import Attended, Listener
from .passes import Passes, prefix, same


@dataclass(frozen=True)
class Fed:
    outputs: list[Tensor]  # per chunk
    expected: list[Tensor]
    cache: Any
    heard: list[Attended]  # in the last step

    @property
    def right(self) -> int:
        """How many chunks come before the first wrong one."""
        return [*map(same, self.outputs, self.expected), False].index(False)

    @property
    def holds(self) -> bool:
        return self.right == len(self.outputs)

    def joined(self) -> tuple[Tensor, Tensor]:
        actual, expected = (torch.cat([each.flatten() for each in side]) for side in (self.outputs, self.expected))
        return actual, expected


def expected_of(passes: Passes, case: Case, chunks: Sequence[int]) -> list[Tensor]:
    full = passes.full(case)
    if full.shape[1] == case.sizes.length:
        return list(full.split(list(chunks), 1))
    return [passes.full(prefix(case, stop)) for _, stop in spans(chunks)]


def fed(
    passes: Passes, protocol: Protocol, case: Case, chunks: Sequence[int], expected: list[Tensor], fresh: bool = True
) -> Fed:
    if fresh:
        passes.borrowed.reset()
        protocol.begin(case)
    steps = protocol.steps(case, chunks)
    results = [next(steps) for _ in chunks[1:]]
    with Listener(passes.borrowed.paths) as listener:
        results.append(next(steps))
    outputs, wanted = [], []
    for (output, _), full, (_, stop) in zip(results, expected, spans(chunks), strict=True):
        count = min(output.shape[1], full.shape[1])  # either may hold the last position only
        if not count or output.shape[::2] != full.shape[::2]:
            raise ValueError(f"a cached step gives shape {list(output.shape)}, and the full pass {list(full.shape)}")
        padded = case.padding["x"][:, stop - count : stop, None] if "x" in case.padding else torch.tensor(False)
        outputs.append(output[:, -count:].masked_fill(padded, 0))
        wanted.append(full[:, -count:].masked_fill(padded, 0))
    return Fed(outputs, wanted, results[-1][1][protocol.pick], listener.heard)

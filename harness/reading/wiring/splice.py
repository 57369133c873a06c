"""Run what lies between two points of a model on vectors of our own.

The model is still called as a whole, so each layer gets the masks and the layout that it really gets.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...calling.convention import Convention
from ...core.case import Case
from ...core.causes import Place
from ...tracing.graph import Node
from ...tracing.interceptor import Interceptor, Op, in_place
from ...tracing.ops import here
from ...tracing.trace import Trace


@dataclass(frozen=True)
class Point:
    """One torch call, in a form that can be recognised in another pass."""

    op: str
    place: Place
    count: int  # of such calls before it
    flipped: bool  # whether its result is sequence first

    @classmethod
    def of(cls, node: Node, trace: Trace) -> "Point":
        earlier = [each for each in trace.nodes if each.index < node.index and not (each.which or each.within)]
        count = sum((each.op, each.place) == (node.op, node.place) for each in earlier)
        return cls(node.op, node.place, count, node.value.ndim == 3 and len(node.value) != trace.case.sizes.batch)


class Reached(BaseException):
    """Not an Exception, so that the user's code does not catch it."""

    def __init__(self, output: Tensor) -> None:
        self.output = output


class Splice(Interceptor):
    def __init__(self, paths: Mapping[int, str], entries: Mapping[Point, Tensor], exit: Point) -> None:
        super().__init__()
        self.paths, self.entries, self.exit = paths, entries, exit
        self.points = {(point.op, point.place, point.count): point for point in (*entries, exit)}
        self.ops = {point.op for point in self.points.values()}
        self.seen: Counter[tuple[str, Place]] = Counter()

    def answer(self, op: Op) -> Any:
        result = op.run()
        if op.name not in self.ops or type(result) is not Tensor:  # a trace holds no call that gives a parameter
            return result
        call = op.name, here(self.paths)
        point = self.points.get((*call, self.seen[call]))
        self.seen[call] += 1
        if point is None:
            return result
        if point in self.entries:
            vectors = self.entries[point].transpose(0, 1) if point.flipped else self.entries[point]
            vectors = vectors.reshape(result.shape).clone(memory_format=torch.contiguous_format)
            result = result.copy_(vectors) if in_place(op.function) else vectors
        if point == self.exit:
            raise Reached(result.transpose(0, 1) if point.flipped else result)
        return result


@dataclass(frozen=True, eq=False)
class Ends:
    paths: Mapping[int, str]
    entries: Mapping[str, Point]  # a stream that has none is passed on as it is
    exit: Point
    drawn: dict[object, dict[str, Tensor]] = field(default_factory=dict)  # the model's own inputs, which may be large

    def run(self, convention: Convention, case: Case) -> Tensor:
        """From the case's vectors at the entries to the exit, under the case's masks."""
        passed = {stream: x for stream, x in case.inputs.items() if stream not in self.entries}
        key = case.sizes, *convention.widths.items(), convention.tokens, convention.special
        if key not in self.drawn:
            self.drawn[key] = convention.case(0, case.sizes).inputs
        outer = replace(case, inputs={stream: x.clone() for stream, x in self.drawn[key].items()} | passed)
        try:
            with Splice(self.paths, {point: case.inputs[stream] for stream, point in self.entries.items()}, self.exit):
                convention(outer)
        except Reached as reached:
            return reached.output if reached.output.ndim == 3 else reached.output.unflatten(0, (len(case.x), -1))
        raise RuntimeError("this call takes another way through the model")

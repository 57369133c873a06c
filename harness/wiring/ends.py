"""Find where a model's layers begin and end, and run what lies between on vectors of our own.

The model is still called as a whole, so each layer gets the masks and the layout that it really gets.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..calling.convention import Convention
from ..core.case import Case
from ..core.causes import Place
from ..parts.cuts import PRODUCTS, STATISTICS, WHOLE_NORMS, Cuts, Pointwise, Sublayer
from ..parts.projection import as_projection, canonical
from ..tracing.ops import KEEPS_VALUES, here, in_place, name_of
from ..tracing.trace import WEIGHS, Node, Trace, ancestors

LOOKUPS = {"embedding", "getitem", "index_select"}
COMPARISONS = {"eq", "ne", "not_equal", "gt", "le"}
ARITHMETIC = {"add", "sub", "mul", "div", "copy"}


@dataclass(frozen=True)
class Point:
    """One torch call, in a form that can be recognised in another pass."""

    op: str
    place: Place
    count: int  # of such calls before it
    flipped: bool  # whether its result is sequence first

    @classmethod
    def of(cls, node: Node, trace: Trace) -> "Point":
        count = sum((n.op, n.place, n.which) == (node.op, node.place, 0) for n in trace.nodes[: node.index])
        return cls(node.op, node.place, count, node.value.ndim == 3 and len(node.value) != trace.case.sizes.batch)


@dataclass(frozen=True)
class Front:
    """What an input goes through before the first layer."""

    start: Node  # the input, or its embedding
    words: Node  # just before positions may be added
    entry: Node
    width: int


def lookup(trace: Trace, stream: str) -> Node | None:
    """The call that turns a stream's ids into rows of a table."""
    ids = trace.inputs[stream].value.flatten().sort().values
    for node in trace.nodes:
        if node.op in LOOKUPS and node.streams == {stream} and any(parent.weighty for parent in node.parents):
            index = next(parent for parent in node.parents if parent.streams)
            if torch.equal(index.value.flatten().sort().values, ids):
                return node
    return None


def compared_ids(trace: Trace, stream: str) -> list[int]:
    """The numbers that the module compares a stream's ids with."""
    found = []
    for node in trace.nodes:
        if node.streams == {stream} and not any(parent.value.is_floating_point() for parent in node.parents):
            others = [
                torch.as_tensor(getattr(each, "value", each)) for each in node.args[1:2] if node.op in COMPARISONS
            ]
            found += [int(each) for each in others if each.numel() == 1] + [0] * (node.op in ("bool", "sign"))
    return found


def is_product(node: Node) -> bool:
    """Of two computed tensors, as in attention."""
    return node.op in PRODUCTS and (node.op in WEIGHS or sum(bool(parent.streams) for parent in node.parents) > 1)


def front_of(trace: Trace, start: Node) -> Front | None:
    """The entry is the last tensor before any norm or attention that everything later is computed from."""
    sizes, flow = trace.case.sizes, {start: start.index}  # node: its last reader
    for node in ancestors([trace.output, *filter(is_product, trace.nodes)]):
        if node.value.is_floating_point() and (parents := [parent for parent in node.parents if parent in flow]):
            flow |= dict.fromkeys([*parents, node], node.index)
    attention = next(filter(is_product, flow), None)
    projections = [n for n in flow if attention and n.index < attention.index and as_projection(n, sizes)]
    gates, reach = [], 0
    for node, read_until in flow.items():
        if node.op in STATISTICS | WHOLE_NORMS or (attention and all(node.index >= p.index for p in projections)):
            break
        if sum(parent in flow for parent in node.parents) > 1 and any(p.index < node.index for p in projections):
            break  # a residual connection: the layers have begun
        if reach <= node.index and node.op not in KEEPS_VALUES and canonical(node, sizes) is not None:
            gates.append(node)
        reach = max(reach, read_until)
    if not gates or (value := canonical(gates[-1], sizes)) is None:
        return None
    return Front(start, [node for node in gates if node.op not in ARITHMETIC][-1], gates[-1], value.shape[-1])


def exit_of(trace: Trace, fronts: Mapping[str, Front]) -> Node | None:
    """The last sum or norm of the last layer. What follows is the head."""
    cuts = Cuts.of(trace, {front.entry: stream for stream, front in fronts.items()})
    if not cuts.attentions:
        return None
    body = cuts.stages[: cuts.stages.index(cuts.attentions[-1]) + 1]
    feed_forwards = 0
    for stage in cuts.stages[len(body) :]:
        # A lone projection that ends before the output was added to the main path, so it is no head.
        if isinstance(stage, Sublayer) and (stage.last.weight or stage.last.node is trace.output):
            feed_forwards += 1
            if feed_forwards > 1 or not stage.last.weight or stage.last.width != fronts["x"].width:
                break
        body.append(stage)
    ends = {stage.end if isinstance(stage, Pointwise) and stage.is_norm else None for stage in body}
    ends |= {stage.last.node for stage in body if isinstance(stage, Sublayer)}
    for node in reversed(ancestors([trace.output])):
        origins, value = cuts.origins.get(node), canonical(node, cuts.sizes)
        ours = origins and origins <= {*body, *fronts, *cuts.twins} and (node.op == "add" or node in ends)
        if ours and value is not None and value.shape[-1] == fronts["x"].width:
            return node
    return None


class Reached(BaseException):
    """Not an Exception, so that the user's code does not catch it."""

    def __init__(self, output: Tensor) -> None:
        self.output = output


class Splice(TorchFunctionMode):
    def __init__(self, paths: Mapping[int, str], entries: Mapping[Point, Tensor], exit: Point) -> None:
        super().__init__()
        self.paths, self.entries, self.exit = paths, entries, exit
        self.points = {(point.op, point.place, point.count): point for point in (*entries, exit)}
        self.ops = {point.op for point in self.points.values()}
        self.seen: Counter[tuple[str, Place]] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if (op := name_of(func)) not in self.ops or not isinstance(result, Tensor):
            return result
        call = op, here(self.paths)
        point = self.points.get((*call, self.seen[call]))
        self.seen[call] += 1
        if point is None:
            return result
        if point in self.entries:
            vectors = self.entries[point].transpose(0, 1) if point.flipped else self.entries[point]
            vectors = vectors.reshape(result.shape).clone(memory_format=torch.contiguous_format)
            result = result.copy_(vectors) if in_place(func) else vectors
        if point == self.exit:
            raise Reached(result.transpose(0, 1) if point.flipped else result)
        return result


@dataclass(frozen=True, eq=False)
class Ends:
    paths: Mapping[int, str]
    entries: Mapping[str, Point]  # a stream that has none is passed on as it is
    exit: Point

    def run(self, convention: Convention, case: Case) -> Tensor:
        """From the case's vectors at the entries to the exit, under the case's masks."""
        passed = {stream: x for stream, x in case.inputs.items() if stream not in self.entries}
        outer = replace(case, inputs=convention.case(0, case.sizes).inputs | passed)
        try:
            with Splice(self.paths, {point: case.inputs[stream] for stream, point in self.entries.items()}, self.exit):
                convention(outer)
        except Reached as reached:
            return reached.output if reached.output.ndim == 3 else reached.output.unflatten(0, (len(case.x), -1))
        raise RuntimeError("this call takes another way through the model")

"""Find the layers of any model in one traced pass, and see what lies around them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..calling.example import Example
from ..calling.hints import submodules
from ..calling.streams import Stream
from ..core.causes import UNREADABLE, Finding
from ..core.weights import members
from ..tracing.borrow import Borrowed
from ..tracing.depth import diverted, settings_of
from ..tracing.graph import Node, ancestors, between, descendants, unmoved
from ..tracing.ops import KEEPS_VALUES, REARRANGES, leaves, mapped
from ..tracing.trace import Recorder
from .parameters import never_ran
from .parts.attention.planes import MOST_PREFIX
from .parts.norm.cut import STATISTICS, WHOLE_NORMS
from .parts.projection import is_weighted
from .wiring.ends import overlaps
from .wiring.pooling import attends, pools_soundly

ROWS = 2
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "cumsum", "cumprod", "fft_fft", "fft_fft2", "fft_rfft"}
# Between two layers, positions may be merged or split and projected.
BETWEEN = KEEPS_VALUES | REARRANGES | STATISTICS | WHOLE_NORMS | {"roll", "add", "sub", "mul", "div", "pow", "sqrt"}
BETWEEN |= {"rsqrt", "linear", "addmm", "conv1d", "conv2d", "batch_norm", "avg_pool2d", "max_pool2d", "unfold"}


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a submodule that returns what it is given, in another state."""

    module: nn.Module
    path: str
    given: tuple[Any, Any]  # with nodes for tensors
    start: Node
    end: Node
    nodes: list[Node]
    returned: list[Node]

    @cached_property
    def joins(self) -> tuple[Node, Node] | None:
        """The call that joins the positions of another input to its own, and what it takes of that input."""
        own = {*descendants([self.start])}
        pairs = ((node, each) for node in self.nodes if node.op == "cat" and node in own for each in node.parents)
        foreign = (pair for pair in pairs if pair[1].streams and pair[1].value.ndim > 2 and pair[1] not in own)
        return next(foreign, None)

    @property
    def streams(self) -> list[Stream]:
        """Both, where one other argument is what it joins."""
        if not self.joins:
            return []
        (join, part), x = self.joins, self.start.value
        before = {*ancestors([part])}
        others = [each.value for each in leaves(self.given, Node) if each in before and each.value.ndim == 3]
        others = [each for each in others if each.size(1) in part.value.shape[1:-1] and each.size(1) > 1]
        if len(others) != 1 or x.ndim != 3:
            return []
        is_first = join.parents[0] is not part
        return [Stream(x, others[0], is_first), Stream(others[0], x, not is_first)]

    @property
    def returns_both(self) -> bool:
        shapes = [each.own.shape for each in self.streams]
        return sum(each.value.shape in shapes and each in self.nodes for each in self.returned) > 1

    @property
    def has_weights_for_another(self) -> bool:
        """Whether some of them serve only a second sequence that it returns."""
        inside = {*self.nodes}.__contains__
        others = [each for each in self.returned if each.value.ndim == 3]
        return any(map(is_weighted, {*ancestors(others, inside)} - {*ancestors([self.end], inside)}))

    @property
    def call(self) -> tuple[Any, Any]:
        args, kwargs = mapped(self.given, Node, lambda each: each.value)
        return args, kwargs

    @cached_property
    def kind(self) -> object:
        """Layers of one kind hold the same settings and make the same calls, with the same masks and indices."""
        calls = [
            (node.op, node.place.line, repr(mapped((node.args, node.kwargs), Node, _outline))) for node in self.nodes
        ]
        return settings_of([self.module])[0] - _indices(self.module), *(each for each in calls if each[0])


def _indices(module: nn.Module) -> set[object]:
    return {each for each in settings_of([module])[0] if each[1] in ("layer_idx", "layer_id", "drop_prob")}


def _outline(node: Node) -> object:
    is_fixed = not (node.streams or node.weighty)
    return node.value.shape, hash(node.value.resolve_conj().numpy().tobytes()) if is_fixed else node.weighty


@dataclass(frozen=True)
class Survey:
    layers: Sequence[Layer] = ()
    nodes: Sequence[Node] = ()  # that any result is computed from
    idle: Sequence[Finding] = ()  # layers that never ran

    @property
    def towers(self) -> int:
        ends = {each.end for each in self.layers}
        return sum(ends.isdisjoint(ancestors([each.start])) for each in self.layers)

    @property
    def kinds(self) -> list[list[Layer]]:
        found: dict[object, list[Layer]] = {}
        for layer in self.layers:
            found.setdefault(layer.kind, []).append(layer)
        return [*found.values()]

    def doubts(self, knows_places: Callable[[Layer], bool]) -> Iterator[Finding]:
        """What keeps sound layers from making a sound model."""
        inside, live = {node for layer in self.layers for node in layer.nodes}, {*self.nodes}
        outside = [node for node in self.nodes if node not in inside and node.streams and node.is_real]
        among = {*descendants(each.end for each in self.layers)} & {*ancestors(each.start for each in self.layers)}
        for node in outside:
            is_stray = attends(node) and not self._pools(node)
            if is_stray or node.op in RECURRENT or (node in among and node.op not in BETWEEN):
                yield UNREADABLE.seen(f"its `{node.op}` belongs to no layer", "", [node.place])
        for layer in self.layers:
            if layer.end not in live:
                yield UNREADABLE.seen(f"the result of `{layer.path}` reaches no output")
            if sum(each.module is layer.module for each in self.layers) > 1:
                yield UNREADABLE.seen(f"`{layer.path}` runs several times")
            later = {*descendants([layer.start])}
            if _lacks_positions(layer, inside) and not any(
                knows_places(each) for each in self.layers if each.end in later
            ):
                yield UNREADABLE.seen(f"no positions were seen to reach `{layer.path}`")

    def _pools(self, softmax: Node) -> bool:
        ends, before = [each.end for each in self.layers], {*ancestors([softmax])}
        lasts = [end for end in ends if end in before][-1:]
        return softmax not in ancestors(ends) and any(pools_soundly(softmax, last, ROWS) for last in lasts)


def survey(borrowed: Borrowed, example: Example) -> Survey:
    """A model of token ids alone has none here. What could not be read of it lies in more than its layers."""
    if not (example.axes and any(x.is_floating_point() and x.ndim > 1 for x in example.tensors.values())):
        return Survey()
    recorder, calls, results = Recorder(borrowed.paths), list[Layer](), list[Node]()

    def noted(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        x = next(leaves((args, kwargs)), None)
        if x is None or x.ndim < 3 or not x.is_floating_point():
            return forward(*args, **kwargs)
        start, first, given = recorder.node_of(x), len(recorder.nodes), mapped((args, kwargs), Tensor, recorder.node_of)
        result = forward(*args, **kwargs)
        if (y := next((each for each in leaves(result) if each.shape == x.shape), None)) is not None:
            path, returned = borrowed.paths[id(module)], [*map(recorder.node_of, leaves(result))]
            calls.append(Layer(module, path, given, start, recorder.node_of(y), recorder.nodes[first:], returned))
        return result

    def call(case: Any) -> Tensor:
        outputs = example.results(case)
        results.extend(map(recorder.node_of, outputs))
        return outputs[0]

    borrowed.reset()
    with diverted(submodules(borrowed.module), noted), torch.no_grad():  # a model may copy its images into a batch
        recorder.run(call, example.with_rows(ROWS))
    ran = {id(node.parameter) for node in recorder.nodes}
    idle = [borrowed.paths[id(each)] for each in borrowed.parameters if id(each) not in ran]
    return Survey([*_innermost(calls)], ancestors(results), [*never_ran(idle, members(borrowed.module))])


def _innermost(calls: Sequence[Layer]) -> Iterator[Layer]:
    """Those that hold an attention and a feed-forward. Calls are listed as they return, so inner ones come first."""
    taken: set[Node] = set()
    for call in calls:
        if taken.isdisjoint(call.nodes) and any(map(attends, call.nodes)) and _has_two_sublayers(call):
            taken |= {*call.nodes}
            yield call


def _has_two_sublayers(call: Layer) -> bool:
    """With a residual sum each, or with one for both."""
    activates = any(node.op in ("relu", "gelu", "silu") and node.value.ndim > 2 for node in call.nodes)
    return _residual_sums(call) + activates > 1


def _residual_sums(call: Layer) -> int:
    """Of a tensor and what at least two projections have made of it, within this call."""
    inside, count = {*call.nodes}, 0
    for total in (node for node in call.nodes if node.op == "add" and len(node.parents) == 2):
        earlier, later = sorted(map(unmoved, total.parents), key=lambda each: each.index)
        way = inside.intersection(between([earlier], [later]))
        count += earlier.size == total.size == later.size and sum(map(is_weighted, way)) > 1
    return count


def _lacks_positions(layer: Layer, inside: set[Node]) -> bool:
    """Whether it is the first after a front end that neither adds a table nor lets patches overlap."""
    front = ancestors([layer.start], lambda node: bool(node.streams))
    is_embedded = any(each.weighty for node in front for each in node.parents)
    if not is_embedded or not inside.isdisjoint(front):
        return False
    if any(map(overlaps, front)):
        return False
    tables = [each.value for node in front if node.op == "add" for each in node.parents if _is_a_table(each)]
    sizes = layer.start.size // ROWS, layer.start.value[0].numel()  # a video's frames may be rows of their own
    return not any(_tells_apart(table, size) for table in tables for size in sizes)


def _is_a_table(node: Node) -> bool:
    """Its rows may be looked up by a count of the words."""
    return not node.streams or (node.op == "embedding" and bool(unmoved(node.argument(0, "input")).op))


def _tells_apart(table: Tensor, entries: int) -> bool:
    """Along some axis it holds vectors for a row of that many entries, and they differ, but for a prefix's."""
    distinct = [
        len(table.movedim(axis, -1).flatten(0, -2).unique(dim=0)) for axis in range(table.ndim * (table.ndim > 1))
    ]
    pairs = zip(distinct, table.shape, strict=False)
    return any(count > 1 and -1 <= entries // width - count <= MOST_PREFIX for count, width in pairs)

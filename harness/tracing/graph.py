"""A traced pass is a graph of nodes. Any piece of it can be run again on other values."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..core.causes import Place
from .interceptor import Op, in_place, name_of
from .ops import KEEPS_VALUES, in_float64, leaves, mapped


@dataclass(frozen=True, eq=False)
class Applied:
    """One call of an `autograd.Function`, which brings its own backward."""

    function: Any
    args: tuple[Any, ...]


@dataclass(eq=False, slots=True, weakref_slot=True, repr=False)
class Node:
    """One tensor, as it was when a call returned it."""

    value: Tensor
    index: float
    op: str = ""  # empty for what the pass did not compute
    parents: tuple["Node", ...] = ()
    place: Place = Place()
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()  # with nodes for tensors
    kwargs: dict[str, Any] = field(default_factory=dict)
    which: int = 0  # among the call's results
    streams: frozenset[str] = frozenset()  # the inputs that it depends on
    parameter: nn.Parameter | None = None
    weighty: bool = False  # computed from parameters, and from no input
    tracked: bool = False  # by autograd
    within: str = ""  # the fused operation that it spells out
    applied: Applied | None = None  # the function in whose forward it was computed
    labels: Tensor | None = None  # each entry's row and position, once somebody has followed them; empty if unknown
    readers: list["weakref.ref[Node]"] = field(default_factory=list)  # weak, so that a trace is freed once dropped

    def __repr__(self) -> str:
        return f"{self.index}:{self.op}{list(self.value.shape)}"

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def swap(self, old: "Node", new: "Node") -> None:
        """Read another node in place of a parent."""
        self.args, self.kwargs, self.parents = mapped(
            (self.args, self.kwargs, self.parents), Node, lambda each: new if each is old else each
        )

    @property
    def children(self) -> list["Node"]:
        return [child for reader in self.readers if (child := reader())]

    @children.setter
    def children(self, nodes: list["Node"]) -> None:
        self.readers = [*map(weakref.ref, nodes)]

    @property
    def size(self) -> int:
        return self.value.numel()

    @property
    def is_real(self) -> bool:
        """As opposed to an index or a boolean mask."""
        return self.value.is_floating_point() or self.value.is_complex()

    @property
    def sources(self) -> list["Node"]:
        """The parents that carry values computed from the inputs."""
        return [parent for parent in self.parents if parent.streams and parent.is_real]


Test = Callable[[Node], bool]


def ancestors(nodes: Iterable[Node], through: Test = lambda node: True) -> list[Node]:
    """These nodes and what they were computed from, in order of execution, as far back as `through` allows."""
    return _reached(nodes, through, lambda node: node.parents)


def descendants(nodes: Iterable[Node], through: Test = lambda node: True) -> list[Node]:
    return _reached(nodes, through, lambda node: node.children)


def _reached(nodes: Iterable[Node], through: Test, onward: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and through(node):
            found.add(node)
            waiting += onward(node)
    return sorted(found, key=lambda node: node.index)


def between(starts: Iterable[Node], ends: Iterable[Node]) -> list[Node]:
    """What lies on a way from a start to an end, without the starts."""
    reached = set(starts)
    first = min(node.index for node in reached)
    path = []
    for node in ancestors(ends, lambda node: node.index > first and node not in reached):
        if not reached.isdisjoint(node.parents):
            reached.add(node)
            path.append(node)
    return path


def unmoved(node: Node) -> Node:
    """The earliest node that holds the same values, in whatever shape."""
    while node.op in KEEPS_VALUES:
        node = node.parents[0]
    return node


def parameters_of(node: Node) -> list[Node]:
    """The parameters that a weight is made of. An index that picks from them does not count."""
    return [each for each in ancestors([node], lambda each: each.is_real) if each.parameter is not None]


@dataclass(frozen=True)
class Piece:
    """What lies between some nodes and some later ones, as a function."""

    starts: Sequence[Node]
    ends: Sequence[Node]
    nodes: Sequence[Node]
    skipped: Mapping[Node, Node]  # a node, and the earlier one whose value it passes on unchanged

    def __call__(self, *given: Tensor) -> list[Tensor]:
        values = dict(zip(self.starts, given, strict=True))
        with torch.no_grad():
            for node in self.nodes:
                if earlier := self.skipped.get(node):
                    values[node] = _shaped_like(node, values.get(earlier, earlier.value))
                elif node.function:
                    values[node] = rerun(node, values)
        return [values.get(end, end.value) for end in self.ends]

    def flat(self, vector: Tensor) -> Tensor:
        """With the values of all starts in one vector, and those of all ends in another."""
        pieces = vector.split([start.size for start in self.starts])
        given = (piece.view(start.value.shape) for piece, start in zip(pieces, self.starts, strict=True))
        return torch.cat([value.flatten() for value in self(*given)])


def piece(starts: Iterable[Node], ends: Iterable[Node], skipped: Mapping[Node, Node] | None = None) -> Piece:
    starts, ends = list(starts), list(ends)
    return Piece(starts, ends, between(starts, ends), skipped or {})


def replay(target: Node, given: Mapping[Node, Tensor]) -> Tensor:
    """What the target would have been, had some earlier nodes held other values."""
    return piece(given, [target])(*given.values())[0]


def rerun(node: Node, values: Mapping[Node, Tensor]) -> Tensor:
    assert node.function
    args, kwargs = mapped((node.args, node.kwargs), Node, lambda each: values.get(each, each.value))
    if node.op in ("view", "view_as") and node.value.dtype == args[0].dtype:  # new values may have other strides
        return torch.reshape(args[0], node.value.shape)
    if in_place(node.function) or kwargs.get("inplace") or node.op == "view_as_complex":
        args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
    kwargs = {name: value for name, value in kwargs.items() if name != "out"}
    result = in_float64(Op(name_of(node.function), node.function, args, kwargs))
    tensor: Tensor = args[0] if result is None else list(leaves(result))[node.which]
    return tensor


def _shaped_like(node: Node, value: Tensor) -> Tensor:
    return value.reshape(node.value.shape) if value.numel() == node.size else value.expand(node.value.shape)

"""Record one forward pass as a graph of torch calls. Hooks would not do: code that calls `.forward` bypasses them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.case import Case
from ..core.causes import Place
from .borrow import Borrowed
from .ops import DROPOUTS, Widen, here, in_float64, in_place, leaves, mapped, name_of

PACKED_ATTENTION = inspect.signature(F.multi_head_attention_forward)
QUESTIONS = {"shape", "size", "dim", "ndim", "dtype", "device", "len", "version", "is_floating_point"}
WEIGHS = {"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


@dataclass(eq=False)
class Node:
    """One tensor, as it was when a call returned it."""

    value: Tensor
    index: int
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

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def ancestors(nodes: Iterable[Node], through: Callable[[Node], bool] = lambda node: True) -> list[Node]:
    """These nodes and what they were computed from, in order of execution, as far back as `through` allows."""
    found: set[Node] = set()
    waiting = list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found and through(node):
            found.add(node)
            waiting += node.parents
    return sorted(found, key=lambda node: node.index)


def replay(target: Node, given: Mapping[Node, Tensor]) -> Tensor:
    """What the target would have been, had some earlier nodes held other values."""
    values, start = dict(given), min(node.index for node in given)
    with Widen(), torch.no_grad():
        for node in ancestors([target], lambda node: node.index > start and node not in given):
            if node.function and any(parent in values for parent in node.parents):
                args, kwargs = mapped((node.args, node.kwargs), Node, lambda n: values.get(n, n.value).clone())
                result = node.function(*args, **kwargs)
                values[node] = args[0] if result is None else list(leaves(result))[node.which]
    return values.get(target, target.value)


class Trace(TorchFunctionMode):
    """Dropout that is switched on is noted and passed over, so that the rest of the pass can still be read."""

    def __init__(self, borrowed: Borrowed, call: Callable[[Case], Tensor], case: Case, fresh: bool = True) -> None:
        super().__init__()
        self.paths, self.case = borrowed.paths, case
        self.nodes: list[Node] = []
        self.dropouts: list[Node] = []
        self._known: dict[int, tuple[Tensor, int, Node]] = {}  # holding the tensor keeps its id from being reused
        self._written: Node | None = None
        case = case.map_inputs(lambda x: x.clone().requires_grad_(x.is_floating_point() and torch.is_grad_enabled()))
        self.inputs = {stream: self.node(tensor) for stream, tensor in case.inputs.items()}
        for stream, node in self.inputs.items():
            node.streams = frozenset([stream])
        if fresh:
            borrowed.reset()
        with self:
            output = call(case)
        self.output = self.node(output)

    def node(self, tensor: Tensor) -> Node:
        _, version, node = self._known.get(id(tensor), (None, 0, None))
        if node is None:
            parameter = tensor if isinstance(tensor, nn.Parameter) else None
            return self._add(tensor, Node(tensor.detach(), 0, parameter=parameter, weighty=parameter is not None))
        if version != tensor._version and node.parameter is None and self._written:  # through another view
            parents = (node, self._written)
            streams = node.streams | self._written.streams
            return self._add(
                tensor, Node(tensor.detach().clone(), 0, "written", parents, self._written.place, streams=streams)
            )
        return node

    def _add(self, tensor: Tensor, node: Node) -> Node:
        node.index, node.tracked = len(self.nodes), tensor.requires_grad
        self.nodes.append(node)
        self._known[id(tensor)] = tensor, tensor._version, node
        return node

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            return self._unpack_attention(PACKED_ATTENTION.bind(*args, **kwargs or {}))
        return self._record(func, args, dict(kwargs or {}))

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (op := name_of(func)) in QUESTIONS:
            return func(*args, **kwargs)
        args, kwargs, dropped = _without_dropout(op, args, kwargs)
        read: dict[Node, None] = {}

        def noted(tensor: Tensor) -> Node:
            read[node := self.node(tensor)] = None
            return node

        called = mapped(args, Tensor, noted), mapped(kwargs, Tensor, noted)
        result = in_float64(func, args, kwargs)
        if op in WEIGHS:  # a query without keys would spread NaN over every later stage
            result = mapped(result, Tensor, torch.nan_to_num)
        written = in_place(func) or bool(kwargs.get("inplace"))
        results = [args[0]] if op == "setitem" else list(leaves(result))
        if not results or isinstance(results[0], nn.Parameter):
            return result
        parents = tuple(read)
        if op.endswith("_like") or op.startswith("new"):
            parents = ()
        elif op.endswith("_as") or op == "to":  # the other tensor lends only its shape or type
            parents = parents[:1]
        elif op == "copy" and parents[0].weighty:  # nothing is left of the weights that are written over
            parents = parents[-1:]
        streams = frozenset().union(*(parent.streams for parent in parents))
        weighty = not streams and any(parent.weighty for parent in parents)
        place = here(self.paths)
        for which, tensor in enumerate(results):
            value = tensor.detach().clone() if streams else tensor.detach()
            node = self._add(tensor, Node(value, 0, op, parents, place, func, *called, which, streams, None, weighty))
            self._written = node if written else self._written
            if dropped and which == 0:
                self.dropouts.append(node)
        return result

    def _unpack_attention(self, bound: inspect.BoundArguments) -> tuple[Tensor, Tensor | None]:
        """torch's packed attention as four visible projections around its own arithmetic."""
        bound.apply_defaults()
        given = dict(bound.arguments)
        width = given["embed_dim_to_check"]
        identity = torch.eye(width)

        def rows(packed: Tensor | None, block: int) -> Any:
            piece = slice(block * width, (block + 1) * width)
            return None if packed is None else self._record(Tensor.__getitem__, (packed, piece), {})

        for block, name in enumerate(("query", "key", "value")):
            own = f"{name[0]}_proj_weight"
            weight = given[own] if given["use_separate_proj_weight"] else rows(given["in_proj_weight"], block)
            given[name] = self._record(F.linear, (given[name], weight, rows(given["in_proj_bias"], block)), {})
            given[own] = identity
        out = given["out_proj_weight"], given["out_proj_bias"]
        given |= dict.fromkeys(["in_proj_weight", "in_proj_bias", "out_proj_bias"])
        given |= {"out_proj_weight": identity, "use_separate_proj_weight": True}
        context, weights = self._record(F.multi_head_attention_forward, (), given)
        return self._record(F.linear, (context, *out), {}), weights


def _without_dropout(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], bool]:
    """The call with its dropout rate set to zero, and whether it would have dropped anything."""
    if op in DROPOUTS:
        position, name = 1, "p"
        active = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
    elif op in WEIGHS - {"softmax"}:
        position, name, active = 4, "dropout_p", kwargs.get("training", True)
    else:
        return args, kwargs, False
    if position < len(args):
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs, bool(active and args[position])
    return args, kwargs | {name: 0.0}, bool(active and kwargs.get(name))

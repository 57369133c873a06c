"""Record one forward pass as a graph of torch calls. Hooks would not do: code that calls `.forward` bypasses them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.case import Case
from ..core.weights import members
from .borrow import Borrowed
from .functions import RUNNING
from .graph import Applied, Node
from .interceptor import Interceptor, Op, in_place
from .ops import PRETENDED, here, in_float64, invoke_users_code, leaves, mapped
from .private import version_of
from .spelling import SPELT_OUT, is_fused
from .steady import switch_off_dropout

QUESTIONS = {"shape", "size", "dim", "ndim", "len", "version", "is_floating_point", "requires_grad"}
Call = Callable[[Case], Tensor]


@dataclass(frozen=True)
class Trace:
    case: Case
    inputs: dict[str, Node]
    nodes: list[Node]
    dropouts: list[Node]  # those that were switched on; they are passed over, so that the rest can still be read
    output: Node


def traced(borrowed: Borrowed, call: Call, case: Case, fresh: bool = True) -> Trace:
    """`fresh` first undoes what earlier calls have left in the module."""
    recorder = Recorder(borrowed.paths)
    if fresh:
        borrowed.reset()
    return recorder.run(call, case)


def trace_of(module: nn.Module, call: Call, case: Case) -> Trace:
    """Of a module as it is now."""
    return Recorder({id(member): path for path, member in members(module).items()}).run(call, case)


class Recorder(Interceptor):
    def __init__(self, paths: Mapping[int, str]) -> None:
        super().__init__()
        self.paths = paths
        self.nodes: list[Node] = []
        self.dropouts: list[Node] = []
        self.failing: Node | None = None  # the call that raised, without its result
        self._known: dict[int, tuple[Tensor, int, Node]] = {}  # holding the tensor keeps its id from being reused
        self._within = ""
        self._tracking = torch.is_grad_enabled()
        self._sharing: dict[int, list[Node]] = defaultdict(list)  # by storage, of the first `_indexed` nodes
        self._indexed = 0
        self._writes: dict[int, list[tuple[Node, Tensor]]] = defaultdict(list)  # by storage

    def run(self, call: Call, case: Case) -> Trace:
        given = case.map_inputs(lambda x: x.clone().requires_grad_(x.is_floating_point() and torch.is_grad_enabled()))
        inputs = {stream: self.node_of(tensor) for stream, tensor in given.inputs.items()}
        for stream, node in inputs.items():
            node.streams = frozenset([stream])
        with self:
            output = invoke_users_code(call, given)
        return Trace(case, inputs, self.nodes, self.dropouts, self.node_of(output))

    def answer(self, op: Op) -> Any:
        if op.name in PRETENDED:
            return in_float64(op)
        if op.name in QUESTIONS:
            return op.run()
        if is_fused(op.name, op.args) and not in_place(op.function):
            return self._spell_out(op)
        return self._record(op)

    def _spell_out(self, op: Op) -> Any:
        with torch.no_grad(), torch.random.fork_rng([]):
            in_float64(op)  # what torch refuses must still be refused
        try:
            self._within = op.name
            with self:
                return SPELT_OUT[op.name](*op.args, **op.kwargs)
        finally:
            self._within = ""

    def _record(self, op: Op) -> Any:
        dropped = switch_off_dropout(op)
        name, func, args, kwargs = op.name, op.function, op.args, op.kwargs
        read: dict[Node, None] = {}

        def noted(tensor: Tensor) -> Node:
            read[node := self.node_of(tensor)] = None
            return node

        called = mapped(args, Tensor, noted), mapped(kwargs, Tensor, noted)
        writes = (in_place(func) or kwargs.get("inplace")) and args and isinstance(args[0], Tensor)
        if writes:
            self._preserve(args[0])
        try:
            result = in_float64(op)
        except Exception:
            self.failing = Node(torch.empty(0), len(self.nodes), name, tuple(read))
            raise
        if name == "softmax" and result.isnan().any():  # a query without keys would spread NaN over every later stage
            result = result.nan_to_num()
        results = [args[0]] if name == "setitem" else list(leaves(result))
        if not results or isinstance(results[0], nn.Parameter):
            return result
        parents = _value_parents(name, tuple(read))
        streams = frozenset().union(*(parent.streams for parent in parents))
        weighty = not streams and any(parent.weighty for parent in parents)
        place, applied = here(self.paths), self._applying()
        for which, tensor in enumerate(results):
            node = Node(tensor.detach(), 0, name, parents, place, func, *called, which, streams, None, weighty)
            node.applied = applied
            self._add(tensor, node)
        if dropped:
            self.dropouts.append(self.nodes[-1])
        if writes:
            self._writes[_storage(args[0])].append((self.nodes[-1], args[0].detach()))
        return result

    def _applying(self) -> Applied | None:
        """The outermost `autograd.Function` that is running. Torch switches gradients off inside one."""
        return RUNNING.get() if self._tracking and not torch.is_grad_enabled() else None

    def node_of(self, tensor: Tensor) -> Node:
        _, version, node = self._known.get(id(tensor), (None, 0, None))
        if node is None:
            parameter = tensor if isinstance(tensor, nn.Parameter) else None
            return self._add(tensor, Node(tensor.detach(), 0, parameter=parameter, weighty=parameter is not None))
        if node.applied:  # its result joins autograd only on the way out
            node.tracked = tensor.requires_grad
        if version != version_of(tensor) and node.parameter is None:
            for write, view in [each for each in self._writes[_storage(tensor)] if each[0].index > node.index]:
                node = self._written(tensor, node, write, view)
        return node

    def _written(self, tensor: Tensor, before: Node, write: Node, view: Tensor) -> Node:
        """A tensor after something was written to another view of its memory."""
        parents, streams = (before, write), before.streams | write.streams
        function = partial(_write_through, own=tensor.detach(), view=view)
        node = Node(tensor.detach(), 0, "written", parents, write.place, function, parents, streams=streams)
        return self._add(tensor, node)

    def _add(self, tensor: Tensor, node: Node) -> Node:
        node.index, node.tracked, node.within = len(self.nodes), tensor.requires_grad, self._within
        for parent in node.parents:
            parent.readers.append(weakref.ref(node))
        self.nodes.append(node)
        self._known[id(tensor)] = tensor, version_of(tensor), node
        return node

    def _preserve(self, overwritten: Tensor) -> None:
        """Nodes share their tensors' memory until something is about to write to it."""
        for node in self.nodes[self._indexed :]:
            self._sharing[_storage(node.value)].append(node)
        self._indexed = len(self.nodes)
        for node in self._sharing.pop(_storage(overwritten), []):
            node.value = node.value.clone() if node.parameter is None else node.value  # it may be being initialised


def _value_parents(op: str, read: tuple[Node, ...]) -> tuple[Node, ...]:
    if op.endswith("_like") or op.startswith("new"):
        return ()
    if op.endswith("_as") or op == "to":  # the other tensor lends only its shape or type
        return read[:1]
    return read[-1:] if op == "copy" and read[0].weighty else read  # nothing is left of those weights


def _storage(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # under vmap a tensor has none
        return id(tensor)


def _write_through(before: Tensor, written: Tensor, *, own: Tensor, view: Tensor) -> Tensor:
    memory = before.new_zeros(own.untyped_storage().nbytes() // own.element_size())
    positions = torch.arange(len(memory))
    ours, theirs = (positions.as_strided(x.shape, x.stride(), x.storage_offset()) for x in (own, view))
    memory[ours] = before
    memory[theirs] = written
    return memory[ours]

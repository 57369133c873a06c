"""Borrow a module in place and give it back exactly as it was.

A deep copy would be simpler, but many modules cannot be copied, and one that holds a lambda goes on using the
original's weights.
"""

import contextlib
import io
import operator
import random
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.oracle import reference_path
from ..core.weights import members, randomise


@contextlib.contextmanager
def calm() -> Iterator[None]:
    """Float64, one code path, seeded and silent; afterwards torch's flags and every random state are as before."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for context in (
            torch.random.fork_rng([]),
            reference_path(),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()),  # a module that prints would do so hundreds of times
        ):
            stack.enter_context(context)
        torch.set_default_dtype(torch.float64)
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        yield


@dataclass
class Borrowed:
    module: nn.Module
    paths: dict[int, str]  # by id, of every submodule and parameter
    parameters: list[nn.Parameter]
    frozen: list[nn.Parameter]
    drawn: list[nn.Parameter]  # all but the frozen tables
    rounding: float  # of the coarsest tensor that it came with, if that is coarser than float32
    reset: Callable[[], None]  # forget whatever calls have left in the module's attributes

    def randomise(self, seed: int) -> None:
        randomise(self.drawn, seed)


@contextlib.contextmanager
def borrow(module: nn.Module) -> Iterator[Borrowed]:
    """The module in eval mode and float64 on the CPU, working on copies of its tensors."""
    found = members(module)
    modules = [each for each in found.values() if isinstance(each, nn.Module)]
    parameters = [each for each in found.values() if isinstance(each, nn.Parameter) and each.is_floating_point()]
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    projections = {id(each.weight) for each in modules if isinstance(each, nn.Linear)}
    tables = {id(p) for p in frozen if p.ndim > 1 and id(p) not in projections}
    with calm(), contextlib.ExitStack() as stack:
        containers = _containers(modules)
        stack.callback(_snapshot(containers))
        held = [*parameters, *(value for each in containers for _, value in _items(each) if isinstance(value, Tensor))]
        halves = [torch.finfo(each.dtype).eps for each in held if each.dtype in (torch.float16, torch.bfloat16)]
        copies: dict[tuple[int, torch.Size], Tensor] = {}  # parameters that share memory go on sharing it
        for parameter in parameters:
            stack.callback(_give_back, parameter, parameter.data, parameter.grad, parameter.requires_grad)
            parameter.grad = None
            parameter.data = copies.setdefault((parameter.data_ptr(), parameter.shape), _widened(parameter))
            parameter.requires_grad_(True)
        for container in containers:
            for key, value in _items(container):
                if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                    container[key] = _widened(value)
        for each in modules:
            each.eval()
        paths = {id(member): name for name, member in found.items()}
        drawn = [parameter for parameter in parameters if id(parameter) not in tables]
        yield Borrowed(module, paths, parameters, frozen, drawn, max(halves, default=0.0), _snapshot(containers))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def _give_back(parameter: nn.Parameter, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    parameter.grad = None
    parameter.data = data
    parameter.requires_grad_(requires_grad)
    parameter.grad = grad


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, list) else []


def _containers(modules: list[nn.Module]) -> list[Any]:
    """Each module's attribute dict, and the lists, dicts, sets and plain objects that those hold, three deep."""
    found: dict[int, Any] = {}

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, nn.Module | Tensor | type | FunctionType | ModuleType) or depth > 3:
            return
        if not isinstance(value, list | dict | set | tuple):
            value = getattr(value, "__dict__", None)
        if type(value) is tuple:
            for item in value:
                visit(item, depth + 1)
        elif isinstance(value, list | dict | set) and id(value) not in found:
            found[id(value)] = value
            for _, item in _items(value):
                visit(item, depth + 1)

    for module in modules:
        visit(vars(module), 0)
    return list(found.values())


def _snapshot(containers: list[Any]) -> Callable[[], None]:
    saved = [(container, _flat(container), _items(container)) for container in containers]

    def restore() -> None:
        for container, flat, items in saved:
            if (container or flat) and not _same(_flat(container), flat):
                container.clear()
                if isinstance(container, list):
                    container.extend(flat)
                else:
                    container.update(items if isinstance(container, dict) else flat)

    return restore


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))

"""Keep torch.compile and DistributedDataParallel from noticing that a module was borrowed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from ..core.weights import members
from .private import compiler_is_loaded, is_compiled
from .state import exchanging

PARALLEL = (nn.DataParallel.forward, nn.parallel.DistributedDataParallel.forward)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside any wrappers that only compile or distribute it."""
    if is_compiled(module) or is_parallel(module):
        return unwrapped(next(module.children()))
    return module


def is_parallel(module: nn.Module) -> bool:
    return getattr(type(module), "forward", None) in PARALLEL


@contextlib.contextmanager
def uncompiled(module: nn.Module) -> Iterator[None]:
    """Compiled code runs eagerly, and compiled submodules have the paths that they had before."""
    modules = [each for each in members(module).values() if isinstance(each, nn.Module)]
    inner = {id(each): next(each.children()) for each in modules if is_compiled(each)}
    with (
        exchanging(module, inner),
        torch.compiler.set_stance("force_eager") if compiler_is_loaded() else contextlib.nullcontext(),
    ):
        yield


@contextlib.contextmanager
def stand_ins(module: nn.Module) -> Iterator[None]:
    """Other parameters on the same memory, for those whose gradient accumulator somebody holds.

    A parameter loses its accumulator for good when its dtype changes, and with it the hooks that synchronise it.
    """
    parameters = [each for each in members(module).values() if isinstance(each, nn.Parameter)]
    with torch.inference_mode(False):
        new = {id(each): stand_in(each, each.data) for each in parameters if _accumulator_is_held(each)}
    with exchanging(module, new):
        yield


def stand_in(parameter: nn.Parameter, data: torch.Tensor) -> nn.Parameter:
    other = data.as_subclass(type(parameter))
    vars(other).update(vars(parameter))
    other.requires_grad_(parameter.requires_grad)
    return other


def _accumulator_is_held(parameter: nn.Parameter) -> bool:
    """One that nobody holds is made anew each time, and so forgets a mark."""
    if nn.parameter.is_lazy(parameter) or parameter.is_inference() or not parameter.requires_grad:
        return False
    _marks(parameter)[__name__] = True
    return bool(_marks(parameter).pop(__name__, False))


def _marks(parameter: nn.Parameter) -> Any:
    return get_gradient_edge(parameter).node.metadata

"""Know which `autograd.Function` is running. Its `apply` passes no torch function mode and leaves no Python frame."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

from torch.autograd.function import Function, FunctionCtx

from .graph import Applied

RUNNING: ContextVar[Applied | None] = ContextVar("running", default=None)  # the outermost


@contextlib.contextmanager
def announcing() -> Iterator[None]:
    """Meanwhile each function's `forward` keeps `RUNNING` up to date."""
    forwards = {function: function.forward for function in _subclasses(Function)}  # first, as some are inherited
    with contextlib.ExitStack() as stack:
        for function, forward in forwards.items():
            stack.enter_context(mock.patch.object(function, "forward", staticmethod(_announced(function, forward))))
        yield


def _subclasses(base: type[Function]) -> Iterator[type[Function]]:
    for each in base.__subclasses__():
        if not each.__module__.startswith("torch."):
            yield each
        yield from _subclasses(each)


def _announced(function: type[Function], forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def announced(*args: Any, **kwargs: Any) -> Any:
        given = tuple(each for each in args if not isinstance(each, FunctionCtx))
        token = RUNNING.set(RUNNING.get() or Applied(function, given))
        try:
            return forward(*args, **kwargs)
        finally:
            RUNNING.reset(token)

    return announced

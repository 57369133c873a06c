"""A way to build something, as a tree of calls whose values can still be changed. `...` is a value yet to be chosen."""

import argparse
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..errors import is_users
from ..loading.program import Missing

STARRED = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
PLAIN = bool, int, float, str, type(None)
Change = Callable[[str, Any, "Call"], Any]  # of a setting: its name, its value and the call that takes it


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    function: Callable[..., Any]
    named: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)  # passed only if they are changed
    unnamed: tuple[Any, ...] = ()

    @property
    def is_config(self) -> bool:
        return not (is_module_class(self.function) or inspect.isfunction(self.function))

    def __repr__(self) -> str:
        named = (f"{name}={shown(value)}" for name, value in self.named.items())
        return f"{self.name}({', '.join([*map(shown, self.unnamed), *named])})"


def is_module_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def parameters(function: Callable[..., Any]) -> dict[str, Parameter]:
    """A constructor that only passes `*args, **kwargs` on has those of its base."""
    lineage: tuple[Any, ...] = function.__mro__ if isinstance(function, type) else ()
    bases = [each for each in lineage[1:] if is_module_class(each) and each is not nn.Module]
    for each in (function, *bases):
        found = dict(inspect.signature(each).parameters)
        if not found or any(parameter.kind not in STARRED for parameter in found.values()):
            break
    return found


def call_of(name: str, function: Callable[..., Any], /, *unnamed: Any, **named: Any) -> Call:
    """Arguments get their parameters' names, and those that are required and absent get `...`."""
    listed = {key: each for key, each in parameters(function).items() if each.kind not in STARRED}
    kinds = {each.kind for each in parameters(function).values()}
    if Parameter.POSITIONAL_ONLY in kinds or len(unnamed) > len(listed):
        return Call(name, function, named, unnamed=unnamed)
    given = dict(zip(listed, unnamed, strict=False)) | named
    required = {key: ... for key, each in listed.items() if each.default is each.empty}
    defaults = {key: opened(each.default) for key, each in listed.items() if key not in required | given}
    return Call(name, function, required | given, defaults)


def opened(value: Any) -> Any:
    """A ready configuration as a call that copies it, so that its sizes can be changed like any others."""
    if isinstance(value, Missing):
        return ...
    if type(value) is dict and value and all(isinstance(key, str) and key.isidentifier() for key in value):
        return Call("dict", dict, {key: opened(each) for key, each in value.items()})
    if fields := fields_of(value):
        title = (value if isinstance(value, type) else type(value)).__name__
        settings = {key: opened(each) for key, each in fields.items()}
        return Call(title, functools.partial(_copied, value), defaults=settings)
    return value


def fields_of(value: Any) -> dict[str, Any]:
    """The settings of a configuration. Empty for anything else."""
    kind = value if isinstance(value, type) else type(value)
    if issubclass(kind, nn.Module | Missing) or (isinstance(value, type) and dataclasses.is_dataclass(value)):
        return {}
    if hasattr(kind, "_asdict") and value is not kind:
        return dict(value._asdict())
    if isinstance(value, Mapping):
        held = dict(value) if len(value) < 200 else {}  # or it is a vocabulary
    elif isinstance(value, SimpleNamespace | argparse.Namespace) or _is_users_class(kind) or "Config" in kind.__name__:
        owners = [*(each for each in reversed(kind.__mro__) if _is_users_class(each)), value]
        held = {key: each for owner in owners for key, each in getattr(owner, "__dict__", {}).items()}
    else:
        return {}
    public = {key: each for key, each in held.items() if isinstance(key, str) and not key.startswith("_")}
    return {key: each for key, each in public.items() if type(each) in (*PLAIN, list, tuple, dict, Missing)}


def _is_users_class(kind: type) -> bool:
    file = getattr(inspect.getmodule(kind), "__file__", None)
    return bool(file and is_users(file))


def _copied(original: Any, /, **changes: Any) -> Any:
    if isinstance(original, type):
        return type(original.__name__, (original,), changes)
    if isinstance(original, tuple):
        return original._replace(**changes)  # type: ignore[attr-defined]
    if isinstance(original, dict):
        duplicate = type(original)(original | changes)
    else:
        duplicate = copy.copy(original)
        for name, value in changes.items():
            object.__setattr__(duplicate, name, value)  # it may be frozen
    return duplicate


def calls_in(call: Call) -> Iterator[Call]:
    yield call
    for value in (*call.unnamed, *call.named.values(), *call.defaults.values()):
        if isinstance(value, Call):
            yield from calls_in(value)


def settings(call: Call) -> list[tuple[str, Any]]:
    pairs = [pair for each in calls_in(call) for pair in (each.named | each.defaults).items()]
    return [(name, value) for name, value in pairs if not isinstance(value, Call)]


def changed(call: Call, change: Change) -> Call:
    """What stands in the tree twice, as a shared embedding does, stays one thing."""

    @functools.cache
    def visit(call: Call) -> Call:
        def new(name: str, value: Any) -> Any:
            return visit(value) if isinstance(value, Call) else change(name, value, call)

        defaults = {name: new(name, value) for name, value in call.defaults.items()}
        moved = {name: value for name, value in defaults.items() if not same(value, call.defaults[name])}
        named = {name: new(name, value) for name, value in call.named.items()} | moved
        kept = {name: value for name, value in defaults.items() if name not in moved}
        return replace(call, named=named, defaults=kept, unnamed=tuple(new("", each) for each in call.unnamed))

    return visit(call)


def same(first: Any, second: Any) -> bool:
    return first is second or (isinstance(first, (*PLAIN, list, tuple, Call)) and repr(first) == repr(second))


def made(value: Any) -> Any:
    @functools.cache
    def make(call: Call) -> Any:
        return call.function(*map(each, call.unnamed), **{name: each(value) for name, value in call.named.items()})

    def each(value: Any) -> Any:
        return make(value) if isinstance(value, Call) else value

    return each(value)


def shown(value: Any) -> str:
    if value is ...:
        return "..."
    if isinstance(value, (*PLAIN, list, tuple, Call, torch.dtype)) and len(text := repr(value)) < 2000:
        return text
    if isinstance(value, torch.device):
        return repr(str(value))
    return getattr(value, "__name__", None) or f"<{type(value).__name__}>"

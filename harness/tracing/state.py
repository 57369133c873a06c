"""What a module holds in its attributes: find it, exchange it for a while, and put it back."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..core.weights import members

DEPTH = 3
Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]


def containers_of(module: nn.Module) -> list[Container]:
    """Each submodule's attribute dict, and the lists, dicts, sets and plain objects that those hold, three deep."""
    found: dict[int, Container] = {}

    def visit(value: Any, depth: int) -> None:
        if isinstance(value, nn.Module | Tensor | type | FunctionType | ModuleType) or depth > DEPTH:
            return
        if not isinstance(value, list | dict | set | deque | tuple):
            value = getattr(value, "__dict__", None)
        if isinstance(value, tuple):
            for item in value:
                visit(item, depth + 1)
        elif isinstance(value, list | dict | set | deque) and id(value) not in found:
            found[id(value)] = value
            for _, item in _items(value):
                visit(item, depth + 1)

    for member in members(module).values():
        if isinstance(member, nn.Module):
            visit(vars(member), 0)
    return list(found.values())


def held(containers: list[Container], kind: Any) -> list[Any]:
    """Each instance of `kind` in the containers and in their tuples, once."""

    def inside(value: Any) -> Iterator[Any]:
        return chain.from_iterable(map(inside, value)) if isinstance(value, tuple) else iter([value])

    values = (each for container in containers for _, value in _items(container) for each in inside(value))
    return list({id(value): value for value in values if isinstance(value, kind)}.values())


def exchange(containers: list[Container], new: Mapping[int, Any]) -> None:
    """Put each value of `new` wherever the object with that id is held."""

    def exchanged(value: Any) -> Any:
        if type(value) is functools.partial and any(
            id(each) in new for each in (*value.args, *value.keywords.values())
        ):
            keywords = {name: exchanged(each) for name, each in value.keywords.items()}
            return functools.partial(value.func, *exchanged(value.args), **keywords)
        if isinstance(value, tuple) and not _same(items := list(map(exchanged, value)), list(value)):
            return getattr(value, "_make", type(value))(items)
        return new.get(id(value), value)

    for container in containers:
        for key, value in _items(container):
            if (other := exchanged(value)) is not value:
                container[key] = other  # type: ignore[index]  # a set has no items


@contextlib.contextmanager
def exchanging(module: nn.Module, new: Mapping[int, Any]) -> Iterator[None]:
    """`exchange` for a while, also in the closures of the functions that the module holds."""
    containers = containers_of(module) if new else []
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot(containers))
        exchange(containers, new)
        for cell in (cell for function in held(containers, FunctionType) for cell in function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # the cell is empty
                if id(old := cell.cell_contents) in new:
                    stack.callback(setattr, cell, "cell_contents", old)
                    cell.cell_contents = new[id(old)]
        yield


def snapshot(containers: list[Container]) -> Callable[[], None]:
    """A function that gives the containers their present contents back."""
    saved = [(container, _flat(container), _items(container)) for container in containers]
    lengths = list(map(len, containers))
    filled = [container for container in containers if container]
    views = [*filled, *(dict.values(container) for container in filled if isinstance(container, dict))]
    contents = list(chain.from_iterable(views))

    def restore() -> None:
        # This runs before every pass, so the usual answer is found with no loop in Python.
        if list(map(len, containers)) == lengths and all(map(operator.is_, chain.from_iterable(views), contents)):
            return
        for container, flat, items in saved:
            if (container or flat) and not _same(_flat(container), flat):
                container.clear()
                if isinstance(container, list | deque):
                    container.extend(flat)
                elif isinstance(container, set):
                    container.update(flat)
                else:  # some kinds of dict refuse `update`
                    for key, value in items:
                        container[key] = value

    return restore


def _items(container: Container) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return list(container.items())
    return [] if isinstance(container, set) else list(enumerate(container))


def _flat(container: Container) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same(now: list[Any], then: list[Any]) -> bool:
    return len(now) == len(then) and all(map(operator.is_, now, then))

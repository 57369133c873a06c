"""Layers repeat. Find those that an earlier one can stand for, and run a model without them."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from types import MethodType
from typing import Any

from torch import nn

from ..core.weights import members

KEPT = 2  # at least, so that one layer is seen to feed another
LEFT_OUT = 3  # fewer are not worth it
PLAIN = bool, int, float, str, type(None)
COUNTS_LAYERS = re.compile("layer|depth|block|^n$", re.I).search


class Unlike(BaseException):
    """The layers that were kept do not stand for the others. Not an Exception, so that no user's code catches it."""


@dataclass(frozen=True, eq=False)
class Stack:
    path: str
    holder: nn.Module
    layers: dict[str, nn.Module]
    like: tuple[int, ...]  # for each layer, the kept one that stands for it
    counts: list[tuple[dict[str, Any], str]]  # the attributes in which its owner keeps their number

    @property
    def kept(self) -> int:
        return max(self.like) + 1

    @property
    def pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        """Each layer that is left out, with the one that stands for it."""
        layers = [*self.layers.values()]
        return [(layer, layers[like]) for layer, like in zip(layers, self.like, strict=True)][self.kept :]

    def set_depth(self, depth: int) -> None:
        for name in [*dict(self.holder.named_children())][depth:]:
            delattr(self.holder, name)
        for name in [*self.layers][:depth]:
            self.holder.add_module(name, self.layers[name])
        for holder, name in self.counts:
            holder[name] = depth

    def repeats_of(self, path: str) -> dict[int, str]:
        """By layer, the paths that one in a kept layer stands for."""
        homes = [f"{self.path}.{name}".lstrip(".") for name in self.layers]
        return {
            number: homes[number] + path.removeprefix(homes[like])
            for number, like in enumerate(self.like)
            if number != like and f"{path}.".startswith(f"{homes[like]}.")
        }


def repeats_of(stacks: Iterable[Stack], path: str) -> list[str]:
    return [each for stack in stacks for each in stack.repeats_of(path).values()]


def stacks_of(module: nn.Module) -> list[Stack]:
    """They look alike. `laws/depth.py` confirms that they compute alike."""
    found = [_stack(*each) for each in lists_in(module)]
    found = [each for each in found if len(each.layers) == len(each.holder)]  # type: ignore[arg-type]
    stacks = [each for each in found if each.pairs and all(map(_has_a_norm, each.layers.values()))]
    held = [id(each) for _, each in module.named_parameters(remove_duplicate=False)]
    in_layers = [id(each) for stack in stacks for each in stack.holder.parameters()]
    is_shared = sum(map({*in_layers}.__contains__, held)) > len({*in_layers}) or len({*in_layers}) < len(in_layers)
    return [] if is_shared or sum(len(each.pairs) for each in stacks) < LEFT_OUT else stacks


def lists_in(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module, nn.Module]]:
    """The outermost, each with its path and its owner."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.Sequential) and any(True for _ in child.children()):
            yield f"{path}{name}", module, child
        else:
            yield from lists_in(child, f"{path}{name}.")


def _stack(path: str, owner: nn.Module, holder: nn.Module) -> Stack:
    layers = dict(holder.named_children())
    kinds = [
        (each, _shapes(layer)) for each, layer in zip(settings_of([*layers.values()]), layers.values(), strict=True)
    ]
    kept = min(max(KEPT, 1 + max(map(kinds.index, kinds))), len(kinds))
    last = {kind: number for number, kind in enumerate(kinds[:kept])}
    like = *range(kept), *(last[kind] for kind in kinds[kept:])
    return Stack(path, holder, layers, like, _counts(owner, len(layers)))


def settings_of(layers: Sequence[nn.Module]) -> list[frozenset[tuple[str, str, object]]]:
    """The classes and plain attributes within each, but for one that only counts the layers."""
    found = [
        {(path, name): value for path, part in layer.named_modules() for name, value in _attributes(part)}
        for layer in layers
    ]
    indices = {key for own in found[:1] for key in own if _counts_up([each.get(key) for each in found])}
    return [frozenset((*key, value) for key, value in own.items() if key not in indices) for own in found]


def _counts_up(values: list[Any]) -> bool:
    return len(values) > 1 and type(values[0]) is int and values == [*range(values[0], values[0] + len(values))]


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    yield "__class__", type(module)
    yield from (item for item in vars(module).items() if isinstance(item[1], PLAIN) and item[0] != "training")


def parameters_in(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in members(layer).items() if isinstance(each, nn.Parameter)}


def _shapes(layer: nn.Module) -> tuple[object, ...]:
    """A lazy parameter has none yet, and is like no other."""
    return tuple(
        id(each) if nn.parameter.is_lazy(each) else (name, each.shape, each.dtype, each.requires_grad)
        for name, each in parameters_in(layer).items()
    )


def _has_a_norm(layer: nn.Module) -> bool:
    """Heads and experts are kept in lists too. A wrong guess costs only time."""
    return any("norm" in type(each).__name__.lower() for each in layer.modules() if each is not layer)


def stood_for(stacks: Iterable[Stack]) -> dict[nn.Parameter, nn.Parameter]:
    """For each parameter that is left out, the one that stands for it."""
    pairs = [[parameters_in(each).values() for each in pair] for stack in stacks for pair in stack.pairs]
    return {own: kept for pair in pairs for own, kept in zip(*pair, strict=True)}


def _counts(owner: nn.Module, depth: int) -> list[tuple[dict[str, Any], str]]:
    own = vars(owner)
    holders = own, *(vars(each) for each in own.values() if hasattr(each, "__dict__") and not callable(each))
    named = ((holder, name) for holder in holders for name in holder if COUNTS_LAYERS(name))
    return [(holder, name) for holder, name in named if type(holder[name]) is int and holder[name] == depth]


@contextlib.contextmanager
def diverted(layers: Iterable[nn.Module], instead: Callable[..., Any]) -> Iterator[None]:
    """Each one's `forward` goes to `instead(layer, forward, args, kwargs)`. Hooks would miss a direct call."""

    def method(layer: nn.Module) -> MethodType:
        own = layer.forward

        @wraps(getattr(own, "__func__", own))  # some models read the signature of their parts
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return instead(self, own, args, kwargs)

        return MethodType(forward, layer)

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(assigned(vars(layer), "forward", method(layer)))
        yield


@contextlib.contextmanager
def assigned(namespace: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    before: Mapping[str, Any] = {name: namespace[name]} if name in namespace else {}
    namespace[name] = value
    try:
        yield
    finally:
        namespace.pop(name, None)
        namespace.update(before)

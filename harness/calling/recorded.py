"""Call a layer as its model did. Its vectors are ours, and all else is what the model gave it for one row."""

import contextlib
import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.case import Case, Sizes
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, leaves, mapped
from .convention import Convention, Filler
from .example import Example, example_of
from .hints import likely_widths
from .search import by_name, signature_of

IS_MASK = re.compile("mask").search
IS_CACHE = re.compile(r"(kv_)?cache(_params)?|(layer_)?past(_key_values?|_kv)?").fullmatch
MANY = 300  # positions, from which two rows must do


@dataclass(frozen=True)
class Axes:
    """Where a tensor keeps its rows and its features. All other axes are positions."""

    shape: tuple[int, ...]
    rows: int
    features: int

    @property
    def sides(self) -> list[int]:
        return [size for axis, size in enumerate(self.shape) if axis not in (self.rows, self.features)]

    def laid_out(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, self.sides).movedim((0, -1), (self.rows, self.features)).contiguous()

    def canonical(self, x: Tensor) -> Tensor:
        return x.movedim((self.rows, self.features), (0, -1)).flatten(1, -2)


def recorded_calls(borrowed: Borrowed, given: tuple[Any, Any]) -> list[Convention]:
    """Each way to read the call: with or without a memory to attend to, and with the features last or first."""
    example = _without_padding(borrowed, _without_cache(borrowed, given))
    if not example.axes:
        return []
    others = [name for name in example.axes if name != "x" and _is_sequence(example.tensors[name])]
    return [
        _convention(example, {"x": ("x", own)} | memory)
        for own in _axes(borrowed, example, "x")
        for memory in [*({"memory": (name, _axes(borrowed, example, name)[0])} for name in others), {}]
    ]


def _without_cache(borrowed: Borrowed, given: tuple[Any, Any]) -> tuple[Any, Any]:
    """Each call would leave its state in it for the next."""
    args, kwargs = given
    names = [*signature_of(borrowed.module), *[""] * len(args)]
    return (
        tuple(None if IS_CACHE(name) else each for name, each in zip(names, args, strict=False)),
        {name: None if IS_CACHE(name) else each for name, each in kwargs.items()},
    )


def _without_padding(borrowed: Borrowed, given: tuple[Any, Any]) -> Example:
    """A mask for each row hides what that row lacks. The laws of the whole model hold it to that."""
    named = by_name(borrowed.module, given)
    rows = {*next(leaves(given)).shape[:2]}
    masks = {
        id(x) for name, x in named.items() if IS_MASK(name) and isinstance(x, Tensor) and _is_by_row(name, x, rows)
    }
    with contextlib.suppress(*REFUSALS):
        return example_of(borrowed, borrowed.module, mapped(given, Tensor, lambda x: None if id(x) in masks else x))
    return example_of(borrowed, borrowed.module, given)


def _is_by_row(name: str, mask: Tensor, rows: set[int]) -> bool:
    is_square = mask.ndim == 2 and len(mask) == mask.size(1)
    return "pad" in name or (mask.ndim > 1 and len(mask) == min(rows) and not is_square)


def _is_sequence(x: Tensor) -> bool:
    return x.is_floating_point() and x.ndim == 3 and min(x.shape) > 1


def _axes(borrowed: Borrowed, example: Example, name: str) -> list[Axes]:
    shape, rows, widths = tuple(example.tensors[name].shape), example.axes[name], likely_widths(borrowed.module)
    last, first = (Axes(shape, rows, features) for features in (len(shape) - 1, 1))
    return [
        each for each in dict.fromkeys([last, first]) if each.features != rows and shape[each.features] in widths
    ] or [last]


def _convention(example: Example, streams: dict[str, tuple[str, Axes]]) -> Convention:
    lengths = [math.prod(axes.sides) for _, axes in streams.values()]
    batch, spare = [size for size in (3, 2, 5, 7) if size not in lengths and (size != 3 or max(lengths) < MANY)][:2]
    taken = {name for name, _ in streams.values()}

    def others(case: Case) -> dict[str, Tensor]:
        if [x.size(1) for x in case.inputs.values()] != lengths:
            raise ValueError("a layer is called at its model's lengths only")
        first = torch.zeros(len(case.x), dtype=torch.long)
        rest = {name: x.clone() for name, x in example.tensors.items() if name not in taken}
        return {
            name: x.index_select(example.axes[name], first) if name in example.axes else x for name, x in rest.items()
        }

    def function(others: dict[str, Tensor], *inputs: Tensor) -> Tensor:
        own = {name: axes.laid_out(x) for (name, axes), x in zip(streams.values(), inputs, strict=True)}
        result = example.called_with(others | own)
        return streams["x"][1].canonical(next(x for x in leaves(result) if x.shape == own["x"].shape))

    names = "others", *streams
    parameters = {name: inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names}
    arguments: dict[str, Any] = {"others": Filler(others, size_bound=True), **{name: name for name in streams}}
    widths = {stream: axes.shape[axes.features] for stream, (_, axes) in streams.items()}
    sizes = Sizes(batch, *[*lengths, spare][:2])
    return Convention(function, parameters, arguments, widths, sizes=sizes, is_recorded=True)

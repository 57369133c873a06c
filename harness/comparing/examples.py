"""The user's own call, as one more call to compare on, and as data that a baseline can hold."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..analysis import Analysis
from ..calling.convention import Convention
from ..calling.hints import BadHint, Hints
from ..core.case import Case, Sizes
from ..reading.wiring.reading import Reading
from ..tracing.borrow import Borrowed
from ..tracing.depth import PLAIN, Unlike
from ..tracing.ops import REFUSALS, describe, leaves, mapped
from ..tracing.trace import traced

Example = tuple[Any, Any]  # args and kwargs
CONTAINERS: dict[str, Any] = {"tuple": tuple, "list": list}


@dataclass(frozen=True, eq=False)
class AsGiven(Convention):
    """Its one input holds every float of the example, so that they get gradients. All else stays as it was given."""

    floats: Tensor | None = None

    def case(self, seed: int = 0, sizes: Sizes | None = None) -> Case:
        assert self.floats is not None
        return Case({"x": self.floats.clone().view(1, 1, -1)})


def as_given(borrowed: Borrowed, hints: Hints, outputs: slice = slice(None)) -> AsGiven:
    """Its output is those of the module's float results, joined."""
    assert hints.example
    example, module = _copied(hints.example), borrowed.module
    floats = [*{id(x): x for x in leaves(example) if x.is_floating_point()}.values()]
    joined = torch.cat([*(x.flatten().double() for x in floats), torch.zeros(1).double()])
    function = partial(_called, partial(hints.call, module) if hints.call else module, example, floats, outputs)
    parameters = {"x": inspect.Parameter("x", inspect.Parameter.POSITIONAL_OR_KEYWORD)}
    return AsGiven(function, parameters, {"x": "x"}, {"x": len(joined)}, sizes=Sizes(1, 1, 1), floats=joined)


def _called(function: Callable[..., Any], example: Example, floats: list[Tensor], outputs: slice, x: Tensor) -> Tensor:
    parts = x.flatten()[:-1].split([each.numel() for each in floats]) if floats else ()
    values = {id(each): part.view(each.shape) for each, part in zip(floats, parts, strict=True)}
    args, kwargs = mapped(example, Tensor, lambda each: values.get(id(each), each).clone())
    results = [each.flatten() for each in leaves(function(*args, **kwargs)) if each.is_floating_point()]
    return torch.cat(results[outputs]).view(1, 1, -1)


def by_example(borrowed: Borrowed, hints: Hints) -> Analysis:
    """For a module that takes no call but the user's. Nothing of it is read, so its weights go by name."""
    if borrowed.stacks:
        raise Unlike
    borrowed.randomise(0)
    convention = as_given(borrowed, hints)
    try:
        whole = traced(borrowed, convention, convention.case())
    except REFUSALS as error:
        raise BadHint(f"The example is no valid call: {describe(error)}") from error
    return Analysis(borrowed, hints, Reading(convention, whole, dict(convention.widths), {}), ())


def is_valid(borrowed: Borrowed, hints: Hints) -> bool:
    convention = as_given(borrowed, hints)
    try:
        traced(borrowed, convention, convention.case())
    except REFUSALS:
        return False
    return True


def with_values_of(hints: Hints, other: Example | None) -> Hints:
    """Two sides must get the same values. An example of one's own only says under which names to pass them."""
    if other is None:
        return hints
    own, theirs = [*leaves(hints.example or ())], [*leaves(other)]
    if hints.example is None:
        return replace(hints, example=other)
    if [(x.shape, x.dtype) for x in own] != [(x.shape, x.dtype) for x in theirs]:
        return hints
    values = iter(theirs)
    return replace(hints, example=mapped(_copied(hints.example), Tensor, lambda _: next(values)))


def are_alike(one: Example | None, other: Example | None) -> bool:
    """In their tensors."""
    first, second = ([(x.shape, x.cpu().tolist()) for x in leaves(each)] for each in (one, other))
    return bool(one and other) and first == second


def _copied(example: Example) -> Example:
    copies = {id(x): x.detach().cpu().clone() for x in leaves(example)}
    return mapped((tuple(example[0]), dict(example[1])), Tensor, lambda x: copies[id(x)])  # type: ignore[no-any-return]


def encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """As JSON, with its tensors added to `tensors`. Raises TypeError for an object that only a pickle could hold."""
    if isinstance(value, Tensor):
        key = next((key for key, each in tensors.items() if each is value), f"example/{len(tensors)}")
        tensors[key] = value
        return {"tensor": key}
    if type(value) in CONTAINERS.values():
        return {type(value).__name__: [encoded(each, tensors) for each in value]}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": [[key, encoded(each, tensors)] for key, each in value.items()]}
    if type(value) in PLAIN:
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def decoded(data: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "dict":
        return {key: decoded(each, tensors) for key, each in content}
    return tensors[content] if kind == "tensor" else CONTAINERS[kind](decoded(each, tensors) for each in content)


def storable(example: Example) -> Example | None:
    try:
        encoded(copy := _copied(example), {})
    except TypeError:
        return None
    return copy

"""The user's own call, whatever its inputs. Its rows are found by experiment, and the rest stays as it was given."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..core.case import Case
from ..tracing.borrow import Borrowed
from ..tracing.copies import wide
from ..tracing.ops import REFUSALS, Widen, invoke_users_code, leaves, mapped
from ..tracing.private import version_of
from .names import IS_CONDITION
from .rows import keeps_rows_apart
from .search import by_name

ROWS = 3
MOST_TENSORS = 7  # whose subsets are tried


@dataclass(frozen=True)
class Example:
    function: Callable[..., Any]
    given: tuple[tuple[Any, ...], dict[str, Any]]
    tensors: dict[str, Tensor]  # each one that it is given, in float64. The first is called "x"
    axes: Mapping[str, int] = field(default_factory=dict)  # of the rows, in those that have them
    output_axis: int | None = None
    pick: int = 0  # among the tensors that it returns

    def case(self, seed: int = 0) -> Case:
        """Rows first. They all differ, even where the example has one row or only zeros."""
        if not self.axes:
            return Case(self.tensors | {"x": _varied(self.tensors["x"], seed)}, seed=seed)
        return self.with_rows(ROWS, seed)

    def with_rows(self, count: int, seed: int = 0) -> Case:
        rows = {name: self.tensors[name].movedim(axis, 0) for name, axis in self.axes.items()}
        taken = {name: x[torch.arange(count) % len(x)] for name, x in rows.items()}
        conditions = {
            own: _by_row(taken[own]) for own, name in self.names.items() if own in taken and IS_CONDITION(name)
        }
        return Case(taken | conditions | {"x": _varied(taken["x"], seed)}, seed=seed)

    def called_with(self, tensors: Mapping[str, Tensor], more: Mapping[str, Any] | None = None) -> Any:
        by_id = {id(x): tensors[name] for name, x in self.tensors.items()}
        args, kwargs = mapped(self.given, Tensor, lambda x: by_id[id(x)])
        return invoke_users_code(self.function, *args, **kwargs | dict(more or {}))

    @property
    def names(self) -> dict[str, str]:
        """Of the argument that each tensor is, where it is one."""
        named = by_name(self.function, self.given)
        return {own: name for own, x in self.tensors.items() for name, value in named.items() if value is x}

    def results(self, case: Case, more: Mapping[str, Any] | None = None) -> list[Tensor]:
        inputs = {name: x.movedim(0, self.axes.get(name, 0)) if x.ndim else x for name, x in case.inputs.items()}
        copies = {name: x.clone(memory_format=torch.contiguous_format) for name, x in (self.tensors | inputs).items()}
        with Widen():
            result = self.called_with(copies, more)
        for name in inputs if not torch.is_grad_enabled() else ():  # a write to an input shows only here
            if version_of(copies[name]):
                inputs[name].copy_(copies[name])
        return [x for x in leaves(result) if x.is_floating_point()]

    def __call__(self, case: Case, more: Mapping[str, Any] | None = None) -> Tensor:
        output = self.results(case, more)[self.pick]
        return output.movedim(self.output_axis, 0) if self.output_axis else output


def example_of(borrowed: Borrowed, function: Callable[..., Any], given: tuple[Any, Any]) -> Example:
    """It raises what the call raises. Of several layouts that run, one that keeps the rows apart is taken."""
    copies = {id(x): x.detach().cpu().to(wide(x)) for x in leaves(given)}
    wider = mapped((tuple(given[0]), dict(given[1])), Tensor, lambda x: copies[id(x)])
    held = sorted({id(x): x for x in leaves(wider)}.values(), key=lambda x: x.ndim < 2)
    whole = Example(function, wider, {f"x{number or ''}": x for number, x in enumerate(held)})
    if not (held and _results(borrowed, whole, Case(whole.tensors))):
        raise TypeError("it takes no tensor, or returns no float tensor")
    layouts = list(_layouts(borrowed, whole))
    return next((each for each in layouts if keeps_rows_apart(borrowed, each, each.case())), [*layouts, whole][0])


def _layouts(borrowed: Borrowed, whole: Example) -> Iterator[Example]:
    """For each axis of the first input that may hold rows: the most tensors that can grow with it."""
    first, *others = whole.tensors.items()
    for axis, size in enumerate(first[1].shape[:2]):
        fitting = {
            name: axis if x.shape[axis : axis + 1] == (size,) and x.ndim >= first[1].ndim else x.shape.index(size)
            for name, x in others[:MOST_TENSORS]
            if size in x.shape[:2]
        }
        subsets = (names for count in range(len(fitting), -1, -1) for names in itertools.combinations(fitting, count))
        trials = (replace(whole, axes={"x": axis} | {name: fitting[name] for name in names}) for names in subsets)
        yield from itertools.islice(filter(None, (_with_output_axis(borrowed, each) for each in trials)), 1)


def _with_output_axis(borrowed: Borrowed, example: Example) -> Example | None:
    """None unless one axis of an output, and no other, grows with the rows."""
    with contextlib.suppress(*REFUSALS):
        fewer, more = (_results(borrowed, example, example.with_rows(count)) for count in (ROWS - 1, ROWS))
        for pick, (one, other) in enumerate(zip(fewer, more, strict=True)):
            grown = [axis for axis, sizes in enumerate(zip(one.shape, other.shape, strict=True)) if len({*sizes}) > 1]
            if len(grown) == 1 and other.shape[grown[0]] == ROWS:
                return replace(example, output_axis=grown[0], pick=pick)
    return None


def _results(borrowed: Borrowed, example: Example, case: Case) -> list[Tensor]:
    borrowed.reset()
    with torch.no_grad():
        return example.results(case.map_inputs(torch.clone))


def _by_row(x: Tensor) -> Tensor:
    """A smaller timestep or label is as valid as the one that was given."""
    if x.ndim == 1:
        return x.div(torch.arange(1, len(x) + 1), rounding_mode=None if x.is_floating_point() else "floor").to(x.dtype)
    return _varied(x[:, None], 1)[:, 0]


def _varied(x: Tensor, seed: int) -> Tensor:
    """Vectors get noise. Anything else may be ids, lengths or a mask, and only the user knows what is valid."""
    if not x.is_floating_point() or x.ndim < 3 or not x.isfinite().all():
        return x
    return x + torch.randn(x.shape, generator=torch.Generator().manual_seed(seed), dtype=x.dtype) / 10

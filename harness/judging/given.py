"""A module under the user's own call. The laws of behaviour need nothing more."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..calling.example import Example, example_of
from ..calling.guess import guessed_example
from ..calling.hints import BadHint, Hints
from ..calling.search import signature_of
from ..core.case import Case, Sizes
from ..core.subject import Subject
from ..reading.subject import widened_gradients
from ..tracing.borrow import Borrowed
from ..tracing.depth import diverted
from ..tracing.ops import REFUSALS, describe, leaves, mapped


@dataclass
class Given(Subject):
    example: Example | None = None

    def case(self, seed: int = 0, sizes: Sizes | None = None, masked: bool = True) -> Case:
        assert self.example
        return self.example.case(seed)


def example_for(borrowed: Borrowed, hints: Hints) -> Example | None:
    """The user's call or, for a model of images or with conditions, a guess."""
    function = partial(hints.call, borrowed.module) if hints.call else borrowed.module
    try:
        given = hints.example or guessed_example(borrowed, function)
        return example_of(borrowed, function, given) if given else None
    except REFUSALS as error:
        if hints.example:
            raise BadHint(f"The example is no valid call: {describe(error)}") from error
    return None


def given_subject(borrowed: Borrowed, example: Example, layers: Sequence[nn.Module]) -> Subject:
    def bypassed(case: Case) -> Tensor:
        with diverted(layers, _passed_over):
            return example(case)

    args, kwargs = example.given
    free = {name: each for name, each in [*signature_of(example.function).items()][len(args) :] if name not in kwargs}
    is_sequence = example.axes and example.tensors["x"].ndim == 2 + example.tensors["x"].is_floating_point()
    return Given(
        borrowed.module,
        "module",
        example,
        {"x": 0},
        has_rows=bool(example.axes),
        exempt=(*borrowed.parameters,),  # another call may use them
        frozen=(*borrowed.frozen,),
        options=free if is_sequence else {},
        call_with=example,
        differentiate=widened_gradients,
        arguments={own: name for own, name in example.names.items() if own in example.axes and own != "x"},
        results=example.results,
        bypassed=bypassed if layers and example.tensors["x"].ndim > 3 else None,
        example=example,
    )


def _passed_over(layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """It still runs, so that its result has the form that the model expects."""
    x = next(leaves((args, kwargs))).clone()
    return mapped(forward(*args, **kwargs), Tensor, lambda y: x if y.shape == x.shape else y)

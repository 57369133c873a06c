"""A module under the user's own call. The laws of behaviour need nothing more."""

from dataclasses import dataclass
from functools import partial

from ..calling.example import Example, example_of
from ..calling.hints import BadHint, Hints
from ..calling.search import signature_of
from ..core.case import Case, Sizes
from ..core.subject import Subject
from ..reading.subject import widened_gradients
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, describe


@dataclass
class Given(Subject):
    example: Example | None = None

    def case(self, seed: int = 0, sizes: Sizes | None = None, masked: bool = True) -> Case:
        assert self.example
        return self.example.case(seed)


def given_subject(borrowed: Borrowed, hints: Hints) -> Subject:
    assert hints.example
    function = partial(hints.call, borrowed.module) if hints.call else borrowed.module
    try:
        example = example_of(borrowed, function, hints.example)
    except REFUSALS as error:
        raise BadHint(f"The example is no valid call: {describe(error)}") from error
    args, kwargs = hints.example
    free = {name: each for name, each in [*signature_of(function).items()][len(args) :] if name not in kwargs}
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
        example=example,
    )

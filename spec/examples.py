"""The examples on which pytest runs a clause: five that are written out, and those that Hypothesis draws."""

import functools
import os
from dataclasses import dataclass, replace

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from transformer_spec.core.case import SIDES, Sizes
from transformer_spec.spec.subjects import Shape


@dataclass(frozen=True)
class Example:
    shape: Shape
    sizes: Sizes
    sides: tuple[str, ...]  # where the padding falls, as far as the subject allows
    seed: int

    def subject(self, builder, device="cpu"):
        subject = builder(self.shape, self.sizes, self.seed)
        subject.module.to(device)
        sides = tuple(side for side in self.sides if side in subject.sides) or subject.sides
        return replace(subject, sides=sides, device=torch.device(device))


USUAL = Example(Shape(), Sizes(), SIDES, 0)  # no two axes are alike

# Below width 4 a norm all but forgets its input, and nothing can be told apart.
EXAMPLES = (
    USUAL,
    Example(Shape(heads=1, head_width=5, hidden=6, depth=1), Sizes(1, 1, 1), ("right",), 1),  # one of each; odd width
    Example(Shape(heads=4, head_width=4, hidden=16, depth=1), Sizes(4, 4, 4), ("left",), 2),  # all axes alike
    Example(Shape(heads=4, head_width=1, hidden=7, depth=1), Sizes(2, 6, 3), ("inner",), 3),  # more queries than keys
    Example(Shape(heads=3, head_width=7, hidden=20, depth=3), Sizes(1, 2, 6), SIDES, 4),  # deep, with one row
)

DRAWS = int(os.environ.get("TRANSFORMER_SPEC_DRAWS", 2))  # for each subject, beside the explicit examples

SEEDS = st.integers(0, 999)
SHAPES = st.builds(Shape, st.integers(1, 4), st.integers(1, 8), st.integers(4, 20), st.integers(1, 3)).filter(
    lambda shape: shape.width >= 4
)
SIZES = st.builds(Sizes, st.integers(1, 4), st.integers(1, 9), st.integers(1, 9))
PADDED_SIDES = st.lists(st.sampled_from(SIDES), min_size=1, unique=True).map(tuple)
DRAWN = st.builds(Example, SHAPES, SIZES, PADDED_SIDES, SEEDS)


def for_all(name="", **strategies):
    """Hypothesis's `given`, with the same draws on every run. Each `name` has draws of its own."""
    chosen = settings(
        max_examples=DRAWS + 1,  # the first is always the simplest
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(name)(chosen(given(**strategies)(test)))


@functools.cache
def drawn(name):
    """What `for_all(name, example=DRAWN)` tries, but for the simplest, which an explicit example covers."""
    found = []

    @for_all(name, example=DRAWN)
    def note(example):
        found.append(example)

    note()
    return tuple(found[1:])

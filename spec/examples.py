"""The sizes at which pytest runs a clause. All clauses share them, so that each subject is built once."""

from dataclasses import dataclass, replace

import torch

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

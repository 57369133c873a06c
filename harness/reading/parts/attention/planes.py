"""Positions that stand on a plane or in a volume, after a few tokens that stand nowhere."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

MOST_PREFIX = 9  # a class token, and registers


@dataclass(frozen=True)
class Plane:
    prefix: int
    sides: tuple[int, ...]

    @property
    def coordinates(self) -> Tensor:
        """[position, axis], without the prefix."""
        return torch.cartesian_prod(*map(torch.arange, self.sides))

    def __str__(self) -> str:
        return " x ".join(map(str, self.sides))


def planes(length: int, most_axes: int = 2) -> Iterator[Plane]:
    """Each way to lay that many positions out, the squarest first."""
    for axes, prefix in itertools.product(range(2, most_axes + 1), range(min(MOST_PREFIX, length - 3))):
        cells = length - prefix
        divisors = [side for side in range(2, cells) if cells % side == 0]
        shapes = (sides for sides in itertools.product(divisors, repeat=axes) if math.prod(sides) == cells)
        yield from (Plane(prefix, sides) for sides in sorted(shapes, key=max))


def by_offset(values: Tensor, seen: Tensor) -> Plane | None:
    """The plane on which [query, key] values follow from the offset alone, and tell any two offsets apart."""
    for plane in planes(len(values), 3):
        own, counted = (each[plane.prefix :, plane.prefix :] for each in (values, seen))
        number = plane.coordinates @ torch.tensor([(2 * max(plane.sides)) ** n for n in range(len(plane.sides))])
        offsets, which = (number[:, None] - number)[counted].unique(return_inverse=True)
        table = own.new_zeros(len(offsets)).index_put_((which,), own[counted])
        if torch.allclose(table[which], own[counted], 0, 1e-9) and len(table.unique()) == len(table):
            return plane
    return None


def turning_by_axis(turns: Tensor, tolerance: float, most_axes: int) -> Plane | None:
    """The plane on which each pair turns evenly along so many axes, from [position, pair] of complex numbers."""
    for plane in planes(len(turns), 3):
        cells = turns[plane.prefix :].unflatten(0, plane.sides)
        steps = [
            (cells.narrow(axis, 1, side - 1) / cells.narrow(axis, 0, side - 1)).flatten(0, -2)
            for axis, side in enumerate(plane.sides)
        ]
        is_even = all(float((each - each[0]).abs().max()) <= tolerance for each in steps)
        moves = torch.stack([(each[0] - 1).abs() > tolerance for each in steps])  # [axis, pair]
        is_still = bool(((turns[: plane.prefix] / turns[0] - 1).abs() <= tolerance).all())
        if is_even and is_still and bool(moves.any(1).all() and (moves.sum(0) <= most_axes).all()):
            return plane
    return None

"""The ways in which an attention's first projections may hold Q, K and V."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.weights import Slot
from .cuts import Sublayer
from .projection import Projection

Pieces = tuple[tuple[int, Tensor], ...]  # (which first projection, which of its columns)


@dataclass(frozen=True, eq=False)
class Packing:
    roles: tuple[Pieces, ...]  # for q, k and v, head by head
    merged: Tensor | None = None  # where the heads' features stand in the last projection's input, if not in order
    usual: bool = True
    one_head_for_all: bool = False

    def sources(self, cut: Sublayer) -> list[Projection]:
        return [cut.firsts[pieces[0][0]] for pieces in self.roles]

    def take(self, cut: Sublayer) -> list[Tensor]:
        """Q, K, V and the merged heads."""
        qkv = [torch.cat([cut.firsts[i].output[..., columns] for i, columns in pieces], -1) for pieces in self.roles]
        return [*qkv, cut.last.x if self.merged is None else cut.last.x[..., self.merged]]

    def slots(self, cut: Sublayer) -> dict[str, Slot | None]:
        own = [first.slots() for first in cut.firsts]
        slots: dict[str, Slot | None] = {}
        for role, pieces in zip("qkv", self.roles, strict=True):
            for part in own[pieces[0][0]]:
                found = [slot.select(columns) for i, columns in pieces if (slot := own[i].get(part))]
                slots[f"{role}.{part}"] = Slot.stack(found) if len(found) == len(pieces) else None
        slots |= {f"out.{part}": slot for part, slot in cut.last.slots().items()}
        if self.merged is not None and (weight := slots.get("out.weight")):
            slots["out.weight"] = Slot(weight.parameters, weight.positions()[:, self.merged])
        return slots


def packings(cut: Sublayer, heads: int) -> Iterator[Packing]:
    """Those that fit the shapes, the usual ones first."""
    widths, width = [first.width for first in cut.firsts], cut.last.x.shape[-1]
    owner = torch.repeat_interleave(torch.tensor(widths))
    local = torch.cat([torch.arange(each) for each in widths])

    def pieces(columns: Tensor) -> Pieces:
        firsts, counts = owner[columns].unique_consecutive(return_counts=True)
        return tuple(zip(firsts.tolist(), local[columns].split(counts.tolist()), strict=True))

    def fits(q: Pieces, k: Pieces, v: Pieces) -> bool:
        inputs = [[cut.firsts[i].x for i, _ in role] for role in (q, k, v)]
        q_width, k_width, v_width = (sum(len(columns) for _, columns in role) for role in (q, k, v))
        whole = len(q) == len(k) == len(v) and (len(q) == 1 or len(cut.firsts) % len(q) == 0)
        alike = whole and all(torch.equal(x, role[0]) for role in inputs for x in role[1:])
        lengths = [role[0].shape[1] for role in inputs]
        in_step = lengths[1] == lengths[2] and lengths[0] == cut.last.x.shape[1]
        return alike and in_step and q_width == k_width and q_width % heads == 0 and v_width == width

    seen = set()
    for parts, merged, usual in _columns(widths, width, heads):
        roles = [pieces(columns) for columns in parts]
        for order in itertools.permutations(range(3)):
            key = (*(tuple(parts[n].tolist()) for n in order), merged is None)
            if key not in seen and fits(*(chosen := tuple(roles[n] for n in order))):
                seen.add(key)
                yield Packing(chosen, merged, usual, len(parts[0].unique()) < len(parts[0]))


def _columns(widths: list[int], width: int, heads: int) -> Iterator[tuple[list[Tensor], Tensor | None, bool]]:
    """Three sets of columns among all the projections' outputs, end to end."""
    total = sum(widths)
    everything = torch.arange(total)
    if width % heads:
        return
    interleaved = torch.arange(width).view(-1, heads).T.flatten()
    if total == 3 * width:
        sizes = {"p": 3, "h": heads, "d": width // heads}
        for order in ("phd", "hpd", "hdp", "pdh", "dph", "dhp"):
            grid = everything.view([sizes[axis] for axis in order]).permute([order.index(axis) for axis in "phd"])
            if len(widths) == 1 or order in ("phd", "hpd"):
                yield list(grid.flatten(1)), None, order in ("phd", "hpd")
            if order.index("d") < order.index("h"):
                yield list(grid.flatten(1)), interleaved, False
        blocks = everything.split(width)  # of which one serves twice, and one is never used
        for twice in ((0, 1, 1), (0, 0, 2), (0, 2, 2)):
            yield [blocks[n] for n in twice], None, False
        if sorted(widths) == [width, 2 * width]:  # Q alone, and K and V fused per head
            alone, fused = sorted(everything.split(widths), key=len)
            yield [alone, *fused.view(heads, 2, -1).transpose(0, 1).flatten(1)], None, True
    elif set(widths) == {3 * width} and len(widths) < 4:  # a fused projection of each input, of which a third is kept
        for parts, merged, usual in _columns(widths[:1], width, heads):
            yield [part + 3 * width * min(n, len(widths) - 1) for n, part in enumerate(parts)], merged, usual
    elif len(widths) == 3 and total * heads == 3 * width:
        yield [columns.repeat(heads) for columns in everything.split(widths)], None, True
    elif len(widths) == 3:
        yield list(everything.split(widths)), None, True
    elif len(widths) == 3 * heads:  # one module per head, with values of another width
        each = everything.split(widths)
        yield [torch.cat(each[n::3]) for n in range(3)], None, True
    elif set(widths) == {width} and len(widths) < 3:  # a projection serves twice
        each = everything.split(widths)
        yield from (([each[0], again, each[-1]], None, True) for again in each)

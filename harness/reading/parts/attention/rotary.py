"""Rotary positions. The map from projected to final features is measured, so every spelling and rescaling is read.

It is sound if it turns pairs of features, queries and keys alike, by an angle that grows evenly with the position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ....core.causes import Cause, design
from ....core.formula import Step, Weights
from ....laws.angles import ROTARY_PRECISION
from ....tracing.graph import Node
from ....tracing.origins import Origins
from ..part import Deviation, Found, Unknown
from . import rotary_causes as causes
from .planes import Plane, turning_by_axis

ROTARY = design("positions.rotary", "Queries and keys are turned by their positions: {rotary}.", at=("mul",))
TOLERANCE = 2e-4  # a table that was computed in float32 is this far off after 500 positions
HALF_TOLERANCE = 2e-2  # its cosines may be stored in bfloat16


@dataclass(frozen=True)
class Rotary(Step):
    """Feature m pairs with feature m + pairs, and the rest do not turn. The slots put a module's own in that order."""

    frequencies: tuple[tuple[float, ...], ...]  # falling; for all heads alike, or for each
    gain: float = 1.0
    table: Tensor | None = field(default=None, compare=False, repr=False)  # [head, position, pair], as it was rounded
    plane: tuple[int, ...] = field(default=(), compare=False)  # where pairs turn by axis, and only the table holds

    def on_heads(self, weights: Weights, name: str, heads: Tensor) -> Tensor:
        if name == "v":
            return heads
        length, pairs = heads.shape[2], len(self.frequencies[0])
        angles = torch.arange(length)[:, None] * heads.new_tensor(self.frequencies)[:, None]
        turns = torch.polar(torch.ones_like(angles), angles)
        if self.table is not None and length <= self.table.shape[1]:
            turns = self.table[:, :length]
        first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], -1)
        turned = torch.complex(first, second) * turns[:: max(len(turns) // heads.shape[1], 1)] * self.gain
        return torch.cat([turned.real, turned.imag, rest], -1)


@dataclass(frozen=True)
class Mixing:
    """How one side's final features are made of its projected ones."""

    columns: Tensor  # [head, feature, 2]: the two that it takes, or one twice
    factors: Tensor  # [batch, head, position, feature, 2]

    def varies(self, axis: int) -> bool:
        return float((self.factors - self.factors.narrow(axis, 0, 1)).abs().max()) > 1e-12

    @property
    def paired(self) -> Tensor:
        return self.columns[..., 0] != self.columns[..., 1]


@dataclass(frozen=True)
class Turned:
    """The features [head, feature] of queries and of keys in the formula's order, and the factor on their product."""

    queries: Tensor
    keys: Tensor
    scale: float
    found: Found = Found()


class Fault(Exception):
    def __init__(self, cause: Cause, detail: str = "") -> None:
        self.cause, self.detail = cause, detail


def read_rotary(queries: Origins, keys: Origins, nodes: Sequence[Node], crosses: bool) -> Turned:
    q, k = mixing_of(queries), mixing_of(keys)
    products = q.factors[0, :, 0].norm(dim=-1) * k.factors[0, :, 0].norm(dim=-1)
    order = q.columns[..., 0].argsort(stable=True)
    plain = [each.columns[..., 0].gather(1, order) for each in (q, k)]
    if not any(each.paired.any() or each.varies(2) or each.varies(0) for each in (q, k)):
        return Turned(plain[0], plain[1], _constant(q.factors[0, :, 0].sum(-1) * k.factors[0, :, 0].sum(-1)))
    try:
        return _read_turns(q, k, nodes, crosses)
    except Fault as fault:
        evidence = "Observed in the map from projected to final features, measured at each position."
        found = Found([Deviation(fault.cause, fault.detail, None, nodes, evidence)], facts={"positions": "rotary"})
        first = [each.columns.flatten(1).sort().values[:, ::2] for each in (q, k)]
        return Turned(first[0], first[1], float(products.flatten()[-1]), found)


def mixing_of(origins: Origins) -> Mixing:
    index = origins.index
    low, high = index.masked_fill(index < 0, 2**30).amin((0, 2, 4)), index.amax((0, 2, 4))
    is_low, is_high = (
        index == low[:, None, :, None],
        (index == high[:, None, :, None]) & (high != low)[:, None, :, None],
    )
    if not bool((is_low | is_high | (index < 0)).all()):
        raise Unknown("features that are mixed in another way at each position")
    factors = torch.stack([(origins.factor * each).sum(-1) for each in (is_low, is_high)], -1)
    return Mixing(torch.stack([low, high], -1), factors)


def _constant(values: Tensor, tolerance: float = 1e-9) -> float:
    first = values.flatten()[0]
    if float((values - first).abs().max()) > tolerance * float(first.abs()):
        raise Unknown("a factor of its own on each feature or head")
    return float(first)


def _read_turns(q: Mixing, k: Mixing, nodes: Sequence[Node], crosses: bool) -> Turned:
    _require_positions(q, k)
    slots = _pairs(q)
    if not torch.equal(slots, _pairs(k)):
        raise Fault(causes.UNLIKE, "Queries and keys pair their features differently")
    slots = torch.where(_matrices(q, slots)[0, 0, 0].det()[:, None] < 0, slots.flip(1), slots)
    (turns, tolerance), (key_turns, _) = _turns(q, slots), _turns(k, slots)
    of_all_heads = turns[0].transpose(0, 1).flatten(1)
    if not crosses and (plane := turning_by_axis(of_all_heads, tolerance, 1)):
        return _by_axis(q, k, slots, turns, key_turns, plane, nodes)
    try:
        speeds, key_speeds = _speeds(turns, tolerance), _speeds(key_turns, tolerance)
    except Unknown:  # one line would fit any plane, so a pair may turn along several axes only now
        if crosses or not (plane := turning_by_axis(of_all_heads, tolerance, 3)):
            raise
        return _by_axis(q, k, slots, turns, key_turns, plane, nodes)
    together = turns[:, :, 0] * key_turns[:, :, 0].conj()
    if float((speeds - key_speeds).abs().max()) > tolerance:
        backwards = float((speeds + key_speeds).abs().max()) <= tolerance
        raise Fault(causes.UNLIKE, f"Keys turn {'the other way' if backwards else 'at other speeds'} than queries")
    if float((together.imag / together.abs()).abs().max()) > tolerance:
        if crosses:
            raise Unknown("rotary positions that start elsewhere for the keys")
        raise Fault(causes.UNLIKE, "A word's key is turned as if it stood at another position than its query")
    return _described(q, k, slots, speeds, max(turns, key_turns, key=lambda each: each.shape[2]), together.real, nodes)


def _by_axis(
    q: Mixing, k: Mixing, slots: Tensor, turns: Tensor, key_turns: Tensor, plane: Plane, nodes: Sequence[Node]
) -> Turned:
    """It has one size, so the formula takes the table as it was measured."""
    together = turns * key_turns.conj()
    if float((together.imag / together.abs()).abs().max()) > HALF_TOLERANCE:
        raise Fault(causes.UNLIKE, "Keys are turned otherwise than queries")
    if float((turns - turns[:1]).abs().max()) > TOLERANCE:
        raise Unknown("rotary positions by axis that differ from row to row")
    speeds = torch.arange(len(slots), 0.0, -1).expand(turns.size(1), -1)  # they only keep the pairs in order
    turned, words = (
        _described(q, k, slots, speeds, turns, together.real[:, :, 0], nodes),
        f"rotary by axis on a plane of {plane}",
    )
    deviations = [Deviation(ROTARY, words, None, nodes)]
    steps = tuple(replace(step, plane=plane.sides) for step in turned.found.steps if isinstance(step, Rotary))
    return replace(turned, found=Found(deviations, steps=steps, facts={"positions": words}))


def _require_positions(q: Mixing, k: Mixing) -> None:
    varying = [each for each in (q, k) if each.varies(2)]
    for each in varying:
        by_position = each.factors.norm(dim=-1)
        if not each.paired.any() and float((by_position - by_position[..., :1]).abs().max()) < 1e-9:
            raise Unknown("a scale that changes with the position")
    if len(varying) == 1:
        raise Fault(causes.UNLIKE, f"Only the {'queries' if q.varies(2) else 'keys'} are turned")
    if not varying:
        along = "the rows of the batch" if q.varies(0) else "the head axis" if q.varies(1) else None
        raise Fault(causes.AXIS, along) if along else Fault(causes.CONSTANT)


def _pairs(mixing: Mixing) -> Tensor:
    """[pair, 2]: the places in a head of the two final features that take the same two projected ones."""
    paired = mixing.paired
    if not torch.equal(paired, paired[:1].expand_as(paired)):
        raise Unknown("rotary positions in some heads only")
    places = paired[0].nonzero()[:, 0]
    places = places[mixing.columns[0, places, 0].argsort(stable=True)]
    still = mixing.factors[..., ~paired[0], 0]
    if len(places) == 0 or not torch.allclose(still, still[:, :, :1]):
        raise Fault(causes.NO_ROTATION, "scales features by their position without mixing them with a partner")
    if len(places) % 2 or not torch.equal(mixing.columns[:, places[::2]], mixing.columns[:, places[1::2]]):
        raise Fault(causes.NO_ROTATION, "mixes each feature with one that takes another partner")
    return places.view(-1, 2)


def _matrices(mixing: Mixing, slots: Tensor) -> Tensor:
    """[batch, head, position, pair, 2, 2]."""
    return mixing.factors[:, :, :, slots]


def _turns(mixing: Mixing, slots: Tensor) -> tuple[Tensor, float]:
    """Each pair's rotation as a complex number, and how exactly it can be known."""
    matrices = _matrices(mixing, slots)
    size = matrices[:, :, :1].norm(dim=-1).mean(-1)[..., None, None]
    a, b, c, d = (matrices / size).flatten(-2).unbind(-1)
    is_half = any(torch.allclose(a.to(dtype).double(), a, 0, 1e-9) for dtype in (torch.bfloat16, torch.half))
    tolerance = HALF_TOLERANCE if is_half else TOLERANCE
    if float(((a - d).abs() + (b + c).abs()).max()) > tolerance:
        if float(((a - d).abs() + (b - c).abs()).max()) <= tolerance:
            raise Fault(causes.NO_ROTATION, "adds the sine term to both features of a pair: a minus sign is lost")
        if float(((a.hypot(b) - 1).abs() + (c.hypot(d) - 1).abs()).max()) <= tolerance:
            raise Fault(causes.TABLE_LAYOUT)
        raise Fault(causes.NO_ROTATION, "changes the lengths and angles within a pair")
    growth = a.hypot(c).log()
    if float(growth.abs().max()) > tolerance:
        if torch.allclose(growth.diff(dim=2), growth.diff(dim=2)[:, :, :1], atol=1e-6) or growth.std(-1).max() < 1e-9:
            raise Unknown("rotary positions with a scale that changes along the sentence")
        raise Fault(causes.NO_ROTATION, "takes its sine and its cosine of different angles")
    return torch.complex(a, c) * size[..., 0, 0], tolerance


def _speeds(turns: Tensor, tolerance: float) -> Tensor:
    """[head, pair]: the angle from one position to the next, which must be the same everywhere."""
    steps = (turns[:, :, 1:] * turns[:, :, :-1].conj()).angle()
    first = steps[:1, :, :1]
    slips = (steps - first + math.pi).remainder(2 * math.pi) - math.pi
    if float(slips.abs().max()) <= tolerance:
        return (first + slips).mean((0, 2))
    angles = first.abs() * torch.arange(1, turns.shape[2])[:, None]
    if bool((slips.cumsum(2).abs() <= angles / 100 + tolerance).all()):
        raise Fault(ROTARY_PRECISION)
    slowest = first[0, 0, 0].abs().argmin()
    moves = (steps[..., slowest, None] / first[..., slowest, None]).round()  # in positions
    if not bool((torch.polar(torch.ones_like(steps), steps - moves * first) - 1).abs().max() <= 100 * tolerance):
        raise Unknown("rotary positions along several axes")
    start = int((slips.abs() > tolerance).any(0).any(0).any(-1).nonzero()[0]) + 1
    raise Fault(causes.UNEVEN, f"from position {start} on")


def _described(
    q: Mixing, k: Mixing, slots: Tensor, speeds: Tensor, turns: Tensor, gains: Tensor, nodes: Sequence[Node]
) -> Turned:
    order = speeds[0].abs().argsort(descending=True, stable=True)
    slots, speeds, turns = slots[order], speeds[:, order], turns[0][..., order]
    still = (~q.paired[0]).nonzero()[:, 0]
    still = still[q.columns[0, still, 0].argsort()]

    def features(side: Mixing) -> Tensor:
        pairs = side.columns[:, slots[:, 0]]
        pairs = torch.where(speeds[..., None] < 0, pairs.flip(-1), pairs)
        return torch.cat([pairs[..., 0], pairs[..., 1], side.columns[:, still, 0]], 1)

    scale = turning = _constant(gains, HALF_TOLERANCE)
    if len(still):
        scale = _constant(q.factors[0, :, 0, still, 0] * k.factors[0, :, 0, still, 0])
    table = turns / turns[:, :1]
    table = torch.where(speeds[:, None] < 0, table.conj(), table)
    alike = torch.allclose(speeds, speeds[:1], rtol=1e-9, atol=0) and torch.allclose(table, table[:1], 0, TOLERANCE)
    frequencies, table = (speeds.abs()[:1], table[:1]) if alike else (speeds.abs(), table)
    step = Rotary(tuple(map(tuple, frequencies.tolist())), (turning / scale) ** 0.5, table)
    words, conventions = causes.describe(q.columns[0, slots[:, 0]], speeds, q.columns.shape[1])
    deviations = [Deviation(ROTARY, words, None, nodes), *causes.rounded_frequencies(frequencies, nodes)]
    found = Found(deviations, steps=(step,), facts={"positions": words}, conventions=conventions)
    return Turned(features(q), features(k), scale, found)

"""What is added to the scores to tell positions apart: it should depend on the distance alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....core.causes import Cause, design
from ....core.compare import COARSE, difference
from ....core.formula import Step, Weights, distances
from ....core.weights import Slot
from ....tracing.graph import Node, parameters_of, piece
from ..fit import roundest
from ..flow import Flow
from ..part import Deviation, Found, Unknown, fault
from .grid import Weighing
from .mask import Hiding
from .planes import by_offset

ALIBI = design(
    "scores.alibi", "Scores fall with the distance, at a fixed slope in each head (ALiBi).", at=("add", "sub")
)
BY_DISTANCE = design("scores.distance-bias", "Scores get {a bias} for each distance and head.", at=("add",))
BY_OFFSET = design("scores.offset-bias", "Scores get a bias for each offset on a plane, and each head.", at=("add",))
FAVOURS_FAR = Cause(
    "scores.bias-favours-far-keys",
    "The linear bias on the scores rises with the distance, so the farthest keys count most.",
    "It should lower far keys.",
    "Add `slope * (key - query)`, which is never positive under a causal mask.",
    at=("add", "sub"),
    local=True,
)
NOT_BY_DISTANCE = Cause(
    "scores.bias-not-by-distance",
    "The linear bias on the scores {does not follow the distance from query to key}.",
    "It should be a slope for each head, times the distance from the query to the key.",
    "Build it as [head, query, key] from `key - query`.",
    at=("add", "sub"),
    explains=("positions.missing",),
    local=True,
)


@dataclass(frozen=True)
class Slopes(Step):
    slopes: tuple[float, ...]
    signed: bool = False  # whether later keys are raised, rather than lowered like earlier ones

    def on_scores(self, weights: Weights, scores: Tensor) -> Tensor:
        back = distances(*scores.shape[2:])
        return scores - scores.new_tensor(self.slopes)[:, None, None] * (back if self.signed else back.abs())


@dataclass(frozen=True)
class DistanceBias(Step):
    """The weight `distance.weight` is [bucket, head]. Past the distances that were seen, the last bucket goes on."""

    nearest: int  # the lowest distance that was seen; a later key has a negative one
    buckets: tuple[int, ...]  # from that distance on
    times: float = 1.0

    def on_scores(self, weights: Weights, scores: Tensor) -> Tensor:
        place = (distances(*scores.shape[2:]) - self.nearest).clamp(0, len(self.buckets) - 1)
        return scores + self.times * weights["distance.weight"][torch.tensor(self.buckets)[place]].permute(2, 0, 1)


@dataclass(frozen=True)
class OffsetBias(Step):
    def on_scores(self, weights: Weights, scores: Tensor) -> Tensor:
        return scores + weights["offsets.weight"]


def read_bias(flow: Flow, weighing: Weighing, hiding: Hiding) -> Found:
    seen, nodes = ~hiding.hidden, weighing.scoring.nodes
    added = [parent for node in nodes for parent in node.parents if parent not in flow.live and parent.is_real]
    bias = _relative(hiding.resting, seen)
    if not seen.any() or float(bias.abs().max()) < 1e-12:
        return _by_query_alone(hiding.resting, seen, weighing)
    tables = {root for each in added for root in parameters_of(each) if root.value.ndim == 2}
    is_off_the_line = weighing.is_in_blocks or not _follows_the_distance(bias, seen)
    if is_off_the_line and (on_a_plane := _on_a_plane(hiding.resting, seen, nodes)):
        return on_a_plane
    if len(tables) == 1:
        return _learned(weighing, tables.pop(), hiding)
    back = distances(*bias.shape[2:]).expand_as(bias)
    for signed in False, True:
        along = (back if signed else back.abs()) * seen
        slopes = -(bias * along).sum((0, 2, 3)) / along.square().sum((0, 2, 3))
        if (error := difference(-slopes[:, None, None] * along, bias)) <= COARSE:
            step = Slopes(tuple(map(roundest, slopes.tolist())), signed)
            deviation = Deviation(ALIBI, "", None, nodes)
            if bool((slopes < 0).any()):
                deviation = Deviation(FAVOURS_FAR, "", {}, nodes, f"Observed: the slopes are {_listed(slopes)}.")
            return Found(
                [deviation], steps=(step,), facts={"positions": f"ALiBi, slopes {_listed(slopes)}"}, error=error
            )
    nearest, table = by_distance(bias, seen)
    step_by_table = DistanceBias(nearest, tuple(range(len(table))))
    slots, facts = {"distance.weight": Slot((table,))}, {"positions": "a fixed bias by distance"}
    return Found(
        [Deviation(BY_DISTANCE, "a fixed bias", None, nodes)], steps=(step_by_table,), slots=slots, facts=facts
    )


def _follows_the_distance(bias: Tensor, seen: Tensor) -> bool:
    both = seen[..., 1:, 1:] & seen[..., :-1, :-1]
    return difference(bias[..., 1:, 1:][both], bias[..., :-1, :-1][both]) <= COARSE


def _on_a_plane(resting: Tensor, seen: Tensor, nodes: Sequence[Node]) -> Found | None:
    """However it is computed. It has one size, so the formula takes it as it was measured."""
    table, counted = resting.masked_fill(~seen, 0), seen[0, 0]
    if table.size(2) != table.size(3) or difference(table, table[:1].expand_as(table)) > COARSE:
        return None
    mixed = table[0].movedim(0, -1) @ torch.arange(2.0, table.size(1) + 2).sqrt()  # so that every head counts
    if (plane := by_offset(mixed, counted)) is None:
        return None
    words, slots = f"a bias for each offset on a plane of {plane}", {"offsets.weight": Slot((table[0].clone(),))}
    return Found(
        [Deviation(BY_OFFSET, "", None, nodes)], steps=(OffsetBias(),), slots=slots, facts={"positions": words}
    )


def _relative(resting: Tensor, seen: Tensor) -> Tensor:
    """What all keys of a query get alike cancels in the softmax, so its nearest key is taken for zero."""
    nearest = distances(*resting.shape[2:]).abs().expand_as(resting).masked_fill(~seen, 2**30).argmin(-1, keepdim=True)
    return (resting - resting.gather(-1, nearest)).masked_fill(~seen, 0)


def _by_query_alone(resting: Tensor, seen: Tensor, weighing: Weighing) -> Found:
    by_query = resting.masked_fill(~seen, -torch.inf).amax(-1)
    steps = by_query.diff(dim=-1)
    if steps.numel() and steps.isfinite().all() and steps.any() and torch.allclose(steps, steps[..., :1]):
        detail = "depends on the query alone, so the softmax cancels it"
        return fault(NOT_BY_DISTANCE, detail, weighing.scoring.nodes, "Observed on the scores.")
    return Found()


def by_distance(values: Tensor, seen: Tensor) -> tuple[int, Tensor]:
    """The lowest distance, and a table [distance, head] from there on."""
    back = distances(*values.shape[2:]).expand_as(values)
    nearest = int(back[seen].min())
    place, head = (back - nearest)[seen], torch.arange(values.shape[1])[:, None, None].expand_as(values)[seen]
    table = values.new_zeros(int(place.max()) + 1, values.shape[1]).index_put_((place, head), values[seen])
    if difference(table[place, head], values[seen]) > COARSE:
        raise Unknown("a bias on the scores that does not depend on the distance alone")
    return nearest, table


def _learned(weighing: Weighing, table: Node, hiding: Hiding) -> Found:
    """The table is replayed holding its own positions."""
    assert table.parameter is not None
    seen, products = ~hiding.hidden, weighing.products
    way = piece([table, *products.nodes], weighing.logits.nodes)

    def resting(values: Tensor) -> Tensor:
        given = values.view(table.value.shape), *products.write(torch.zeros(products.shape))
        return weighing.logits.read(way(*given), 0.0)

    times = roundest(float(resting(torch.ones(table.size))[seen][0]))
    nearest, index = by_distance(resting(torch.arange(1.0 * table.size)) / times, seen)
    index, heads = index.round().long(), index.shape[1]
    positions = torch.arange(table.size).view(table.value.shape)
    for arranged in (each for each in (positions, positions.T) if each.shape[1] == heads):
        buckets = (arranged[:, 0] == index[:, :1]).long().argmax(1)
        columns = (arranged[buckets[0]] == index[0][:, None]).long().argmax(1)  # the heads may go in another order
        if torch.equal(arranged[buckets][:, columns], index):
            deviation = Deviation(BY_DISTANCE, "a learned bias", None, weighing.scoring.nodes)
            slots = {"distance.weight": Slot((table.parameter,), arranged[:, columns])}
            facts = {"positions": f"a learned bias for {len(arranged)} distances"}
            return Found(
                [deviation], steps=(DistanceBias(nearest, tuple(buckets.tolist()), times),), slots=slots, facts=facts
            )
    raise Unknown("a learned bias on the scores, laid out in a way of its own")


def _listed(slopes: Tensor) -> str:
    return f"{slopes[0]:.3g} to {slopes[-1]:.3g}"

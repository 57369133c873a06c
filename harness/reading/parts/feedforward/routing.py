"""How a router turns its scores into each token's share of each expert, and the ways in which that goes wrong."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.causes import Cause
from ....tracing.graph import Node
from ..part import Deviation

SHOULD = "Each token should get its router's best experts, weighted by their scores and summed."
SCORES = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "root of softplus": lambda logits: F.softplus(logits).sqrt(),
}
FAULTY_SCORES = {
    "the router's raw logits": lambda logits: logits,
    "a softmax over the tokens, not over the experts": lambda logits: logits.flatten(0, -2).softmax(0).view_as(logits),
    "a softmax over the positions, not over the experts": lambda logits: logits.softmax(1),
    "a softmax over the batch, not over the experts": lambda logits: logits.softmax(0),
    "log-probabilities": lambda logits: logits.log_softmax(-1),
    "a softmax of a softmax": lambda logits: logits.softmax(-1).softmax(-1),
}

NO_GRADIENT = Cause(
    "router.constant-weights",
    "The router's weights are constant, {as when a single share is renormalised}, so the router never learns.",
    "The output should depend smoothly on the router's scores.",
    "Weigh each expert by its score. With one expert for each token, take the softmax first and do not renormalise.",
    at=("div", "softmax", "last"),
    local=True,
)
WEIGHTS = Cause(
    "router.weights",
    "The router's experts are weighted by {something other than their scores}.",
    SHOULD,
    "Take one softmax or sigmoid over the experts, and give each chosen expert its own score.",
    at=("softmax", "topk"),
)
CHOICE = Cause(
    "router.choice",
    "The router {does not send each token to its best experts}.",
    SHOULD,
    "Take `topk` over the expert axis, and use the indices that it returns.",
    at=("topk", "max"),
)
OVERWRITTEN = Cause(
    "experts.overwritten",
    "Each routed expert's result replaces the one before it, so a token keeps only one.",
    SHOULD,
    "Add the results up, with `+=` or `index_add_`.",
    at=("setitem", "index_copy", "index_put"),
    local=True,
)


@dataclass(frozen=True)
class Routing:
    chosen: int
    score: str = "softmax"
    renormalised: bool = False
    groups: tuple[int, int, int] | None = None  # how many there are, how many are kept, and by how many best scores
    slip: str = ""

    def __call__(self, logits: Tensor, selection: Tensor | None) -> Tensor:
        """[..., expert]: the share of each, and 0 if it is not chosen. `selection` is a bias on the choice alone."""
        scores = (SCORES | FAULTY_SCORES)[self.score](logits)
        merit = scores if selection is None else scores + selection
        chosen = self._within_groups(merit).topk(self.chosen, largest=self.slip != "worst").indices
        shares = (merit if self.slip == "biased" else scores).gather(-1, chosen)
        if self.slip == "twice":
            shares = shares.softmax(-1)
        if self.renormalised:
            shares = shares / shares.sum(-1, keepdim=True)
        return self._slipped(logits, chosen, shares)

    def _within_groups(self, merit: Tensor) -> Tensor:
        if self.groups is None:
            return merit
        count, kept, best = self.groups
        grouped = torch.unflatten(merit, -1, (count, -1))
        winners = grouped.topk(best).values.sum(-1).topk(kept).indices
        lost = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, winners, False)
        return grouped.masked_fill(lost[..., None], -torch.inf).flatten(-2)

    def _slipped(self, logits: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        nothing = torch.zeros_like(logits)
        changed = {
            "unweighted": torch.ones_like(shares),
            "reversed": shares.flip(-1),
            "first share": shares[..., :1].expand_as(shares),
            "best only": shares * (chosen == chosen[..., :1]),
            "last slot": shares * (chosen == chosen[..., -1:]),
            "last expert": shares * (chosen == chosen.amax(-1, keepdim=True)),
            "no last": shares * (chosen != logits.shape[-1] - 1),
            "no first": shares * (chosen != 0),
            "squared": shares.square(),
        }
        if self.slip == "unmasked":
            return nothing.scatter(-1, chosen, logits.gather(-1, chosen)).softmax(-1)
        if self.slip == "by number":
            chosen = chosen.sort().values
        if self.slip == "by rank":
            chosen = torch.arange(self.chosen).expand_as(chosen)
        return nothing.scatter(-1, chosen, changed.get(self.slip, shares))

    def __str__(self) -> str:
        return self.score + ", renormalised" * self.renormalised + ", in groups" * bool(self.groups)


SLIPS = {
    "unweighted": (NO_GRADIENT, "since they are never applied"),
    "twice": (WEIGHTS, "a second softmax over the chosen probabilities"),
    "biased": (WEIGHTS, "their scores plus the bias that should only steer the choice"),
    "reversed": (WEIGHTS, "each other's scores"),
    "by number": (WEIGHTS, "each other's scores, since the indices were sorted and the scores were not"),
    "unmasked": (WEIGHTS, "a softmax in which the logits that were not chosen count as 0, not as -inf"),
    "no last": (CHOICE, "chooses the last expert, which is never run"),
    "no first": (CHOICE, "chooses the first expert, which is never run"),
    "first share": (WEIGHTS, "the best expert's score, all alike"),
    "squared": (WEIGHTS, "their scores twice"),
    "worst": (CHOICE, "picks the experts with the lowest scores"),
    "by rank": (CHOICE, "sends every token to the first experts, whatever it chose"),
    "best only": (CHOICE, "chooses several experts, and only the best one's result is used"),
    "last slot": (OVERWRITTEN, ""),
    "last expert": (OVERWRITTEN, ""),
}


def routings(choices: list[Node], experts: int) -> Iterator[tuple[Routing, Deviation | None]]:
    """Those that the calls which pick allow, the sound ones first."""
    counts = [each.value.shape[-1] if each.op == "topk" else 1 for each in choices]
    chosen = (
        range(1, experts + 1) if choices[-1].op in ("sort", "argsort") else dict.fromkeys([counts[-1], len(choices)])
    )
    among = [(each.parents[0].value.shape[-1], count) for each, count in zip(choices, counts, strict=True)]
    groups = [(size, kept, best) for size, kept in among[:-1] for best in (1, 2) if experts % size == 0]
    groups = [each for each in groups if each[0] * each[2] <= experts]
    options = itertools.product([*chosen], SCORES, (False, True), [None, *groups])
    sound = [Routing(*each) for each in options if each[0] <= experts]
    for routing in sound:
        constant = routing.chosen == 1 and routing.renormalised
        yield routing, Deviation(NO_GRADIENT, "since a single share is renormalised to 1", {}) if constant else None
    for routing in sound:
        yield from ((replace(routing, slip=slip), Deviation(*named, {})) for slip, named in SLIPS.items())
    for routing in (each for each in sound if each.score == "softmax"):
        yield from ((replace(routing, score=score), Deviation(WEIGHTS, score, {})) for score in FAULTY_SCORES)

"""Follow the main path of one stack, block by block, as post-norm or as pre-norm."""

from dataclasses import dataclass, field

from ..core.causes import Cause, Finding
from ..parts.cuts import Cuts
from ..tracing.trace import Node
from . import connections as causes
from .stages import Explained, Mix, common_path

WORDS = {"self": "self-attention", "cross": "cross-attention", "ff": "feed-forward"}


def spelt(mix: Mix) -> str:
    terms = (f"{'' if by == 1 else f'{by:.4g} * '}{getattr(term, 'name', term)}" for term, by in mix.items())
    return " + ".join(terms) or "nothing"


@dataclass
class Walk:
    """The differences from the standard wiring, under one order of norm and sublayer."""

    cuts: Cuts
    stages: list[Explained]  # of one side: sublayers and norms
    start: Mix
    end: Mix | None  # None where nothing reads this side
    live: set[Node]
    norm_first: bool
    bare: bool = False  # a lone attention may do without norm and residual
    findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sublayers = [stage for stage in self.stages if stage.part != "norm"]
        self.norms = [stage for stage in self.stages if stage.part == "norm"]
        self.mixes = [mix for stage in self.stages for mix in stage.inputs if mix] + [self.end or {}]
        self.history, self.claimed = [self.start], set[Explained]()
        self.lead = self.final = None
        self.own_norm: dict[Explained, Explained | None] = {}
        self.previous: tuple[Explained, Explained | None] | None = None
        first = self.stages[0]
        belongs = self.bare or (self.norm_first and self._norm_before(self.sublayers[0]) is first)
        if first.part == "norm" and not belongs and self._is_live(first):
            self.lead = self._outer_norm(first, "input_norm")
        for sublayer in self.sublayers:
            self._block(sublayer)
        if (last := self.stages[-1]).part == "norm" and last not in self.claimed and self._is_live(last):
            self.final = self._outer_norm(last, "final_norm")
        if self.end is not None:
            self._reads(self.end, self.sublayers[-1], "output")
        self.spare = [norm for norm in self.norms if norm not in self.claimed and self._is_live(norm)]

    @property
    def state(self) -> Mix:
        return self.history[-1]

    @property
    def cost(self) -> tuple[int, bool]:
        """Pre-norm with a faulty residual can equal post-norm exactly. Then the first norm's home tells them apart."""
        layers = [s.name.rpartition(".")[0] for s in self.sublayers]
        homes = [
            common_path([s.path for s, name in zip(self.sublayers, layers, strict=True) if name == layers[n]])
            for n in (0, -1)
        ]

        def within(norm: Explained, home: str) -> bool:
            return common_path([norm.path, home]) == home

        shifted = bool(self.lead and within(self.lead, homes[0]))
        shifted &= self.stages[-1].part != "norm" or not within(self.stages[-1], homes[1])
        causes_found = {finding.cause for finding in self.findings if finding.severity == "fault"}
        return len(causes_found) + bool(self.spare) + shifted, shifted

    def _is_live(self, stage: Explained) -> bool:
        return stage.cut.nodes[-1] in self.live

    def _say(self, cause: Cause, stage: Explained, detail: str, observed: str) -> None:
        finding = stage.finding(cause, detail, f"Observed: {observed}.")
        if cause.id.startswith("wiring.residual") and (node := self._sum_node(stage)):
            finding.places = [node.place]
        finding.picture = None
        self.findings.append(finding)

    def _sum_node(self, sublayer: Explained) -> Node | None:
        joined = (node for node, origins in self.cuts.origins.items() if sublayer.cut in origins and len(origins) > 1)
        return next(joined, None)

    def _outer_norm(self, norm: Explained, role: str) -> Explained:
        self._reads(norm.inputs[0] or {}, norm, role.replace("_", " "))
        self.claimed.add(norm)
        self.history.append({norm: 1.0})
        return norm

    def _norm_before(self, sublayer: Explained) -> Explained | None:
        return next((norm for mix in sublayer.inputs for norm in self.norms if mix == {norm: 1.0}), None)

    def _norm_after(self, sublayer: Explained) -> Explained | None:
        later = self.stages[self.stages.index(sublayer) + 1 :][:1]
        return next((stage for stage in later if stage.part == "norm" and stage not in self.claimed), None)

    def _block(self, sublayer: Explained) -> None:
        word, state = WORDS[sublayer.part], self.state
        norm = self.own_norm[sublayer] = (self._norm_before if self.norm_first else self._norm_after)(sublayer)
        reads = (norm if norm and self.norm_first else sublayer).inputs[0] or {}
        self._reads(reads, sublayer, word, shared=norm in self.claimed)
        if norm:
            self.claimed.add(norm)
        elif not self.bare:
            self._say(
                causes.NORM_MISSING, sublayer, word, f"no norm comes {'before' if self.norm_first else 'after'} it"
            )
        self.previous = sublayer, norm
        carried = next((mix for mix in self.mixes if sublayer in mix), None)
        if carried is None or (norm and not self.norm_first and sublayer not in (norm.inputs[0] or {})):
            if self.end is not None:
                self._say(causes.DISCARDED, sublayer, word, "no later stage reads it")
            self.history.append({norm: 1.0} if norm and not self.norm_first else state)
            return
        later = self.sublayers[self.sublayers.index(sublayer) + 1 :]
        carried = {term: by for term, by in carried.items() if term not in later}
        if norm and not self.norm_first and carried == {sublayer: 1.0} and state | {norm: 1.0} in self.mixes:
            self._say(
                causes.NORM_ON_BRANCH, sublayer, word, f"the block returns {spelt(state)} + norm({sublayer.name})"
            )
            self.history.append(state | {norm: 1.0})
            return
        self._residual(sublayer, norm, carried, (state, reads))
        self.history += [carried, {norm: 1.0}] if norm and not self.norm_first else [carried]

    def _residual(self, sublayer: Explained, norm: Explained | None, carried: Mix, right: tuple[Mix, Mix]) -> None:
        word, observed = WORDS[sublayer.part], f"the sum is {spelt(carried)}"
        rest = {term: by for term, by in carried.items() if term is not sublayer}
        if rest in right and carried[sublayer] == 1:
            return
        if rest.keys() == right[0].keys() or (not rest and carried[sublayer] != 1):
            term = next(iter(right[0]))
            self._say(
                causes.RESIDUAL_SCALED,
                sublayer,
                f"{rest.get(term, 0) / right[0][term]:.4g} x + {carried[sublayer]:.4g} f(x)",
                observed,
            )
        elif not rest:
            if not self.bare:
                self._say(causes.RESIDUAL_MISSING, sublayer, word, f"{sublayer.name} is passed on alone")
        elif self.norm_first and norm in rest:
            self._say(causes.FROM_NORMALISED, sublayer, word, observed)
        else:
            self._say(causes.RESIDUAL_STALE, sublayer, word, observed)

    def _reads(self, reads: Mix, stage: Explained, word: str, shared: bool = False) -> None:
        if reads == self.state:
            return
        observed = f"it reads {spelt(reads)}, not {spelt(self.state)}"
        before, norm = self.previous or (None, None)
        if reads.keys() == self.state.keys():
            self._say(causes.RESIDUAL_SCALED, stage, f"rescaled before the {word} reads it", observed)
        elif before and before.part == "ff" and stage.part == "self" and reads in self.history[: 1 + bool(self.lead)]:
            self._say(causes.UNCHAINED, stage, "", observed)
        elif before and norm and not self.norm_first and before in reads and not self._is_live(norm):
            self._say(causes.NORM_MISSING, before, WORDS[before.part], f"nothing reads {norm.name or 'its norm'}")
            self.history.append(reads)
        elif before and self.norm_first and stage.part == "ff" and self._side_by_side(before, stage, shared):
            self._say(causes.PARALLEL, stage, "", observed)
        else:
            self._say(causes.QUERY_EARLY if stage.part == "cross" else causes.READS_EARLY, stage, word, observed)

    def _side_by_side(self, attention: Explained, feed_forward: Explained, one_norm: bool) -> bool:
        """By design, both are added at once. By accident, the first sum is made and then overlooked."""
        first, second = self._sum_node(attention), self._sum_node(feed_forward)
        if not (first and second):
            return False
        return one_norm or first.place == second.place or first.index > feed_forward.cut.nodes[0].index

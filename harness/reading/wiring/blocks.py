"""Follow the main path of one stack, block by block, as post-norm or as pre-norm."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.causes import Cause
from ...core.role import Role
from ...tracing.graph import Node
from ..parts.modulation import CONDITIONED
from ..parts.part import Deviation, Part, Sort, common_path
from . import causes
from .graph import Graph, Mix, alike, ratio


@dataclass
class Walk:
    """The differences from the standard wiring, under one order of norm and sublayer. `follow` fills it."""

    graph: Graph
    names: Mapping[Part, Role]
    stages: list[Part]  # of one side: sublayers and norms
    end: Mix | None  # None where nothing reads this side
    norm_first: bool
    bare: bool  # a lone attention may do without norm and residual
    history: list[Mix]  # the main path so far
    seen: list[tuple[Part, Deviation]] = field(default_factory=list)
    own_norm: dict[Part, Part | None] = field(default_factory=dict)
    closing: dict[Part, Part] = field(default_factory=dict)  # the norm that ends a layer, by its last sublayer
    claimed: set[Part] = field(default_factory=set)
    lead: Part | None = None
    final: Part | None = None
    multipliers: set[tuple[float, float]] = field(default_factory=set)

    @property
    def sublayers(self) -> list[Part]:
        return [stage for stage in self.stages if stage.sort is not Sort.NORM]

    @property
    def norms(self) -> list[Part]:
        return [stage for stage in self.stages if stage.sort is Sort.NORM]

    @property
    def spare(self) -> list[Part]:
        return [norm for norm in self.norms if norm not in self.claimed and self.graph.is_live(norm)]

    @property
    def _is_adaptive(self) -> bool:
        return bool(self.norms) and all(map(_is_modulated, self.norms))

    @property
    def state(self) -> Mix:
        return self.history[-1]

    @property
    def cost(self) -> tuple[int, bool]:
        """Pre-norm with a faulty residual can equal post-norm exactly. Then the first norm's home tells them apart."""
        last = self.stages[-1]
        shifted = bool(self.lead and _lives_with(self.lead, self.sublayers[:2]))
        shifted &= last.sort is not Sort.NORM or not _lives_with(last, self.sublayers[-2:])
        faults = {deviation.cause for _, deviation in self.seen if deviation.cause.severity == "fault"}
        return len(faults) + bool(self.spare) + shifted, shifted

    def follow(self) -> "Walk":
        first, last = self.stages[0], self.stages[-1]
        feeds_first = self.norm_first and self._norm_before(self.sublayers[0]) is first
        belongs = self.bare or (feeds_first and not self._norms_the_main_path(first))
        if first.sort is Sort.NORM and not belongs and self.graph.is_live(first):
            self.lead = self._outer_norm(first, "input norm")
        for sublayer in self.sublayers:
            self._block(sublayer)
            if norm := self._closing_norm(sublayer):
                self.closing[sublayer] = self._outer_norm(norm, "closing norm")
        if last.sort is Sort.NORM and last not in self.claimed and self.graph.is_live(last):
            self.final = self._outer_norm(last, "final norm")
        if self.end is not None:
            self._reads(self.end, self.sublayers[-1], "output")
        return self

    def _closing_norm(self, sublayer: Part) -> Part | None:
        """A Conformer's layer ends in one, before the next begins with its own."""
        is_conformer = any(stage.sort is Sort.CONVOLUTION for stage in self.stages)
        later = [stage.sort for stage in self.stages[self.stages.index(sublayer) + 1 :][:2]]
        ends = is_conformer and self.norm_first and self.names[sublayer].part == "ff" and later == [Sort.NORM] * 2
        return self._norm_after(sublayer) if ends else None

    def _norms_the_main_path(self, norm: Part) -> bool:
        """Inside the first layer, that would be a residual taken from the wrong tensor."""
        is_summed = any(norm in mix and len(mix) > 1 for mixes in self.graph.inputs.values() for mix in mixes if mix)
        return is_summed and not _lives_with(norm, self.sublayers[:2])

    def _spelt(self, mix: Mix) -> str:
        return spelt(mix, self.names)

    def _say(self, cause: Cause, stage: Part, detail: str, observed: str, at: Node | None = None) -> None:
        self.seen.append((stage, Deviation(cause, detail, {}, [at] if at else (), f"Observed: {observed}.")))

    def _outer_norm(self, norm: Part, word: str) -> Part:
        self._reads(self.graph.input(norm), norm, word)
        self.claimed.add(norm)
        self.history.append({norm: 1.0})
        return norm

    def _norm_before(self, sublayer: Part) -> Part | None:
        mixes = [mix for mix in self.graph.inputs[sublayer] if mix and len(mix) == 1]
        return next((norm for mix in mixes for norm in self.norms if norm in mix), None)

    def _norm_after(self, sublayer: Part) -> Part | None:
        later = self.stages[self.stages.index(sublayer) + 1 :][:1]
        return next((stage for stage in later if stage.sort is Sort.NORM and stage not in self.claimed), None)

    def _block(self, sublayer: Part) -> None:
        word, state = sublayer.sort.value, self.state
        norm = (self._norm_before if self.norm_first else self._norm_after)(sublayer)
        is_spared = norm is not None and norm is self.lead and sublayer is self.sublayers[0]
        norm = None if is_spared else norm
        reads = self.graph.input(norm if norm and self.norm_first else sublayer)
        self._reads(reads, sublayer, word, shared=norm in self.claimed)
        self.own_norm[sublayer] = norm
        self.claimed |= {norm} if norm else set()
        if on_output := self.graph.output_norms.get(sublayer):
            cause = causes.SANDWICH if norm else causes.NORM_ON_BRANCH
            self._say(cause, sublayer, word, "the norm's result joins the main path", on_output.cut.nodes[0])
        elif is_spared:
            self._say(causes.NORM_SPARED, sublayer, "", "it reads the input's norm, and so does the first sum")
        elif not norm and sublayer.sort is Sort.CROSS and self.norm_first and self._is_adaptive:
            self._say(causes.CROSS_SPARED, sublayer, "", "it reads the main path itself")
        elif not (norm or self.bare):
            self._say(
                causes.NORM_MISSING, sublayer, word, f"no norm comes {'before' if self.norm_first else 'after'} it"
            )
        after = norm if norm and not self.norm_first else None
        mixes = [mix for stage in self.stages for mix in self.graph.inputs[stage] if mix] + [self.end or {}]
        carried = next((mix for mix in mixes if sublayer in mix), None)
        if carried is None or (after and sublayer not in self.graph.input(after)):
            if self.end is not None:
                self._say(causes.DISCARDED, sublayer, word, "no later stage reads it")
            self.history.append({after: 1.0} if after else state)
            return
        later = self.sublayers[self.sublayers.index(sublayer) + 1 :]
        carried = {term: by for term, by in carried.items() if term not in later}
        self._residual(sublayer, norm, carried, (state, reads))
        self.history += [carried, {after: 1.0}] if after else [carried]

    def _residual(self, sublayer: Part, norm: Part | None, carried: Mix, right: tuple[Mix, Mix]) -> None:
        word, observed, at = sublayer.sort.value, f"the sum is {self._spelt(carried)}", self.graph.sum_node(sublayer)
        rest, own = {term: by for term, by in carried.items() if term is not sublayer}, carried[sublayer]
        kept = next((found for mix in right if (found := ratio(rest, mix)) is not None), None)
        if kept == 1 and math.isclose(own, 1):
            return
        if kept is not None or rest.keys() == right[0].keys() or (not rest and own != 1):
            times = kept if kept is not None else next(iter(rest.values()), 0.0)
            is_twice = (kept, own) == (2, 1) and all(other == 1 for other, _ in self.multipliers)  # or one of many
            is_design = kept is not None and min(kept, own) > 0 and not is_twice
            self.multipliers |= {(times, own)} if is_design else set()
            cause = causes.MULTIPLIED if is_design else causes.RESIDUAL_SCALED
            self._say(cause, sublayer, f"{times:.4g} x + {own:.4g} f(x)", observed, at)
        elif not rest:
            if not self.bare:
                self._say(causes.RESIDUAL_MISSING, sublayer, word, f"{self.names[sublayer]} is passed on alone", at)
        elif self.norm_first and norm in rest:
            self._say(causes.FROM_NORMALISED, sublayer, word, observed, at)
        else:
            self._say(causes.RESIDUAL_STALE, sublayer, word, observed, at)

    def _reads(self, reads: Mix, stage: Part, word: str, shared: bool = False) -> None:
        if alike(reads, self.state):
            return
        observed = f"it reads {self._spelt(reads)}, not {self._spelt(self.state)}"
        before, norm = next(reversed(self.own_norm.items()), (None, None))
        if reads.keys() == self.state.keys():
            is_design = (ratio(reads, self.state) or 2) != 2
            cause = causes.MULTIPLIED if is_design else causes.RESIDUAL_SCALED
            self._say(cause, stage, f"rescaled before the {word} reads it", observed)
        elif (
            before
            and (before.sort, stage.sort) == (Sort.FF, Sort.SELF)
            and reads in self.history[: 1 + bool(self.lead)]
        ):
            self._say(causes.UNCHAINED, stage, "", observed)
        elif before and self.names[before].part == self.names[stage].part and self.graph.are_branches(before, stage):
            self._say(causes.BRANCHES, stage, "", observed)
        elif before and norm and not self.norm_first and before in reads and not self.graph.is_live(norm):
            self._say(causes.NORM_MISSING, before, before.sort.value, f"nothing reads {self.names[norm]}")
            self.history.append(reads)
        elif before and self.norm_first and stage.sort is Sort.FF and self._side_by_side(before, stage, shared):
            self._say(causes.PARALLEL, stage, "", observed)
        else:
            self._say(
                causes.QUERY_EARLY if self.names[stage].part == "cross" else causes.READS_EARLY, stage, word, observed
            )

    def _side_by_side(self, attention: Part, feed_forward: Part, one_norm: bool) -> bool:
        """By design, both are added at once. By accident, the first sum is made and then overlooked."""
        first, second = self.graph.sum_node(attention), self.graph.sum_node(feed_forward)
        if not (first and second):
            return False
        return one_norm or first.place == second.place or first.index > feed_forward.cut.nodes[0].index


def _is_modulated(norm: Part) -> bool:
    return any(each.op == CONDITIONED for node in norm.cut.nodes for each in node.parents)


def _lives_with(norm: Part, sublayers: list[Part]) -> bool:
    home = common_path(each.path for each in sublayers)
    return common_path([norm.path, home]) == home


def spelt(mix: Mix, names: Mapping[Part, str]) -> str:
    terms = (
        f"{'' if by == 1 else f'{by:.4g} * '}{term if isinstance(term, str) else names[term]}"
        for term, by in mix.items()
    )
    return " + ".join(terms) or "nothing"

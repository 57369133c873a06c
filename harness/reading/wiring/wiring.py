"""Give each part its role, and judge how the parts are connected."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...core.causes import NOTHING_KNOWN, UNEXPLAINED, UNREADABLE, Cause, Finding
from ...core.role import Role
from ..parts.cuts import Cuts
from ..parts.feedforward.activation import NO_ACTIVATION
from ..parts.part import Deviation, Part, Sort
from . import causes
from .blocks import Walk, spelt
from .graph import Graph, Mix, alike, graph_of, with_output_norms_folded
from .layers import SPELLING, STANDARD, in_order, intended_sorts, other_roles, roles_of, sides_of


class Irregular(Exception):
    """The parts form no layers that could be given roles. Without a message, a fault that was seen explains why."""


@dataclass(frozen=True)
class Wiring:
    parts: list[Part]
    graph: Graph  # as it was traced
    roles: dict[Part, Role]
    kind: str | None
    walks: dict[str, Walk]  # by side
    seen: list[tuple[Part, Deviation]]
    unreadable: str | None  # why the layout is unknown; empty if a fault has broken it; None if it is known

    @property
    def attentions(self) -> list[Part]:
        return [part for part in self.parts if part.attends]

    def with_parts(self, new: Mapping[Part, Part]) -> "Wiring":
        """With some parts read anew."""

        def mix(old: Mix | None) -> Mix | None:
            return old and {term if isinstance(term, str) else new.get(term, term): by for term, by in old.items()}

        inputs = {new.get(part, part): [*map(mix, own)] for part, own in self.graph.inputs.items()}
        return replace(
            self,
            parts=[new.get(part, part) for part in self.parts],
            graph=replace(self.graph, inputs=inputs, output=mix(self.graph.output)),
            roles={new.get(part, part): role for part, role in self.roles.items()},
            seen=[(new.get(part, part), deviation) for part, deviation in self.seen],
        )

    @property
    def findings(self) -> list[Finding]:
        judged = [part for part in self.parts if (self.attentions or self.kind) and not self._is_doubtful(part)]
        own = [finding for part in judged for finding in part.findings(self.roles[part])]
        wired = [part.finding(deviation, self.roles[part]) for part, deviation in self.seen]
        return own + ([UNREADABLE.seen(self.unreadable)] if self.unreadable else wired)

    def _is_doubtful(self, part: Part) -> bool:
        """Where the layout is unknown, what looks like a faulty norm or activation may be meant as something else."""
        unexplained = any(each.cause in (UNEXPLAINED, NO_ACTIVATION) for each in part.found.faults)
        bare_norm = part.sort is Sort.NORM and not part.slots
        return bool(self.unreadable and part.found.faults) and (unexplained or bare_norm)


def read_wiring(cuts: Cuts, parts: list[Part]) -> Wiring:
    graph = graph_of(cuts, parts)
    words = {Sort.LINEAR: "linear", **SPELLING}
    reader = _Reader(
        graph, {part: Role("", None, f"{words.get(part.sort, part.sort.value)}.{n}") for n, part in enumerate(parts)}
    )
    try:
        reader.read()
        unreadable = None
    except Irregular as reason:
        unreadable = str(reason)
    # Beside an unread part a connection cannot be called wrong, nor where a feed-forward may be a front end.
    is_unread = not all(part.found.is_whole for part in parts if graph.is_live(part))
    begins_with_ff = any(each.cause is causes.MACARON for _, each in reader.seen)
    if is_unread or (begins_with_ff and all(part.sort is not Sort.CONVOLUTION for part in parts)):
        doubtful = any(each.cause.severity == "fault" for _, each in reader.seen)
        unreadable = unreadable or ("its parts are connected in a way of their own" if doubtful else unreadable)
    return Wiring(parts, graph, reader.roles, reader.kind, reader.walks, reader.seen, unreadable)


@dataclass
class _Reader:
    graph: Graph
    roles: dict[Part, Role]  # numbered in the order of the pass, until they have a role
    kind: str | None = None
    walks: dict[str, Walk] = field(default_factory=dict)
    seen: list[tuple[Part, Deviation]] = field(default_factory=list)

    def read(self) -> None:
        if not any(stage.attends for stage in self.graph.inputs):
            self._read_alone()
            return
        self._require_known_parts()
        self.graph = with_output_norms_folded(self.graph)
        sublayers = [stage for stage in self.graph.inputs if stage.sort is not Sort.NORM]
        sides = self._lone() if len(sublayers) == 1 else self._layers()
        self.roles |= {norm: self.roles[each].beside("output_norm") for each, norm in self.graph.output_norms.items()}
        self._require_sums()
        memory: Mix = {"memory": 1.0}
        crosses = [stage for stage in sublayers if self.roles[stage].part == "cross"]
        for side, own in sides.items():
            encodes = side == "encoder" and len(sides) == 2
            read = self.graph.inputs[crosses[0]][1] if encodes and crosses else None
            end = (read if own[-1] in (read or {}) else None) if encodes else self.graph.output
            start = "memory" if encodes and "memory" in self.graph.cuts.flow.trace.inputs else "x"
            walk = self.walks[side] = self._walk(side, own, {start: 1.0}, end)
            memory = walk.state if encodes else memory
        for stage in (stage for stage in sublayers if stage.attends and stage.form):
            self._judge_inputs(stage, memory)

    def _say(self, cause: Cause, stage: Part, detail: str, observed: str) -> None:
        self.seen.append((stage, Deviation(cause, detail, {}, (), f"Observed: {observed}.")))

    def _require_known_parts(self) -> None:
        """An activation on the main path is reported, and then read as if it were not there."""
        stages = list(self.graph.inputs)
        if strays := self.graph.cuts.strays:
            raise Irregular(f"its `{strays[0].op}` belongs to no attention, feed-forward or norm")
        if any(stage.sort is Sort.LINEAR for stage in stages):
            raise Irregular("a projection belongs to no attention and no feed-forward")
        for stray in (stage for stage in stages if stage.sort is Sort.ACTIVATION):
            if self.graph.is_live(stray):
                self._say(
                    causes.STRAY_ACTIVATION, stray, f"`{stray.cut.nodes[0].op}`", "it is on the way to the output"
                )
            self.graph = self.graph.without(stray)

    def _read_alone(self) -> None:
        """A norm, or a feed-forward with or without its norm and residual. Anything doubtful may be no such part."""
        stages, output = list(self.graph.inputs), self.graph.cuts.flow.trace.output.value
        sorts, x = [stage.sort for stage in stages], self.graph.cuts.flow.trace.case.x
        known = (
            sorts in ([Sort.NORM], [Sort.FF], [Sort.NORM, Sort.FF], [Sort.FF, Sort.NORM]) and output.shape == x.shape
        )
        unexplained = any(each.cause is UNEXPLAINED for stage in stages for each in stage.found.deviations)
        by_groups = any(node.op in ("group_norm", "instance_norm") for stage in stages for node in stage.cut.nodes)
        summed = self.graph.output and all(None not in mixes for mixes in self.graph.inputs.values())
        if not (known and summed) or unexplained or by_groups or self.graph.cuts.strays:
            raise Irregular(NOTHING_KNOWN)
        self.kind = "feedforward" if Sort.FF in sorts else "norm"
        self.roles |= {stage: Role("", None, SPELLING.get(stage.sort, "norm")) for stage in stages}

    def _lone(self) -> dict[str, list[Part]]:
        stages, self.kind = list(self.graph.inputs), "attention"
        self.roles |= {stage: Role("", None, "attention") for stage in stages if stage.attends}
        if len(stages) > 2:
            raise Irregular("one attention has several norms around it")
        return {"attention": stages}

    def _layers(self) -> dict[str, list[Part]]:
        sides = {side: in_order(self.graph, own) for side, own in sides_of(self.graph).items()}
        two_inputs = "memory" in self.graph.cuts.flow.trace.inputs
        for side, own in sides.items():
            sublayers = [stage for stage in own if stage.sort is not Sort.NORM]
            if roles := other_roles(side, sublayers):
                self.roles |= roles
                self.seen += [(each, Deviation(causes.MACARON)) for each in roles if roles[each].part == "early_ff"]
                continue
            sorts = intended_sorts(side, sublayers)
            self._judge_order(side, sublayers, sorts)
            self.roles |= roles_of(side, sublayers, sorts)
            seconds = [each for each, sort in zip(sublayers, sorts, strict=True) if sort is not each.sort]
            if seconds and not two_inputs:
                self._say(causes.ONE_INPUT, seconds[0], "", "the decoder begins at the encoder's input")
            elif seconds and not any("memory" in node.streams for each in seconds for node, _ in each.sources):
                observed = "its keys and values come from the target"
                self._say(causes.MEMORY_UNREAD, seconds[0], "the second attention is another self-attention", observed)
                raise Irregular
        self.kind = "transformer" if len(sides) == 2 and two_inputs else next(iter(sides))
        return sides

    def _judge_order(self, side: str, sublayers: list[Part], sorts: list[Sort]) -> None:
        """Branches count as one sublayer."""
        if sorts != STANDARD[side] * sorts.count(Sort.FF):
            twins = {
                second for first, second in itertools.pairwise(sublayers) if self.graph.are_branches(first, second)
            }
            sorts = [sort for sort, each in zip(sorts, sublayers, strict=True) if each not in twins]
        standard = STANDARD[side] * sorts.count(Sort.FF)
        if not standard or Counter(sorts) != Counter(standard):
            raise Irregular(f"its sublayers are {', '.join(sort.value for sort in sorts[:9]) or 'missing'}")
        if sorts != standard:
            order = ", ".join(sort.value for sort in sorts[:6])
            self._say(causes.ORDER, sublayers[0], order, "that is the order in which they were called")

    def _require_sums(self) -> None:
        broken = next((stage for stage, mixes in self.graph.inputs.items() if None in mixes), None)
        if broken is None and self.graph.output is not None:
            return
        flow, stages = self.graph.cuts.flow, list(self.graph.inputs)
        inside = {node for stage in self.graph.cuts.stages for node in stage.nodes}
        products = [
            node for node in flow.live if node.op == "mul" and node not in inside and len(flow.inputs(node)) == 2
        ]
        if not any(len(self.graph.cuts.origins[node]) > 1 for node in products):
            raise Irregular("a stage reads something other than a sum of inputs and earlier results")
        what = f"The input of {self.roles[broken]}" if broken else "The output"
        self._say(
            UNEXPLAINED, broken or stages[-1], f"{what} is no sum of earlier results", "a product stands for a sum"
        )
        raise Irregular

    def _walk(self, side: str, stages: list[Part], start: Mix, end: Mix | None) -> Walk:
        norms = [stage for stage in stages if stage.sort is Sort.NORM]
        gains = Counter(slot.start for norm in norms if (slot := norm.slots.get("weight")))
        if len(norms) > len(gains) >= len(stages) - len(norms) and max(gains.values()) > 1:
            again = next(norm for norm in norms if (slot := norm.slots.get("weight")) and gains[slot.start] > 1)
            self._say(causes.NORM_REPEATED, again, "", f"{len(gains)} norms are called {len(norms)} times")
            raise Irregular

        def walk(first: bool) -> Walk:
            return Walk(self.graph, self.roles, stages, end, first, self.kind == "attention", [start]).follow()

        chosen = min(map(walk, (False, True)), key=lambda each: each.cost)
        for norm, part in (chosen.lead, "input_norm"), (chosen.final, "final_norm"):
            self.roles |= {norm: Role(side, None, part)} if norm else {}
        self.roles |= {norm: self.roles[each].beside("closing_norm") for each, norm in chosen.closing.items()}
        for sublayer, norm in reversed(chosen.own_norm.items()):
            self.roles |= {norm: self.roles[sublayer].beside("norm")} if norm and norm is not chosen.lead else {}
        chosen = walk(chosen.norm_first)  # again, so that its evidence names the roles
        missing = any(each.cause is causes.NORM_MISSING for _, each in chosen.seen)
        outer = chosen.final or chosen.lead
        if missing and (chosen.spare or (len(chosen.claimed) == len(chosen.sublayers) and outer)):
            misplaced = [*chosen.spare, outer or norms[0]][0]
            self._say(causes.NORM_ORDER, misplaced, "", "there are enough norms, yet one block has none")
            raise Irregular
        if chosen.spare:
            raise Irregular("a block has more than one norm")
        self.seen += chosen.seen
        one_layer = len(chosen.sublayers) == len(STANDARD.get(side, ())) and not chosen.final
        if self.kind == side and one_layer and len(stages) == len(self.graph.inputs):
            self.kind = f"{side}_layer"
        return chosen

    def _judge_inputs(self, stage: Part, memory: Mix) -> None:
        query, keys, values = (mix or {} for mix in self.graph.inputs[stage])
        names, streams = self.roles, self.graph.cuts.flow.trace.inputs
        observed = f"queries are {spelt(query, names)}, keys {spelt(keys, names)} and values {spelt(values, names)}"
        crosses, asks = names[stage].part == "cross", "x" in stage.sources[0][0].streams
        right = (memory, memory) if crosses else (query, query)
        if self.kind == "attention" and "memory" in streams:
            right = memory, {"value": 1.0} if "value" in streams else memory
        wrong = [
            name
            for name, mix, due in zip(("keys", "values"), (keys, values), right, strict=True)
            if not alike(mix, due)
        ]
        if crosses and not asks:
            self.seen = [each for each in self.seen if each[1].cause is not causes.QUERY_EARLY]
            self._say(causes.WRONG_INPUT, stage, "The cross-attention takes its queries from the encoder", observed)
        elif wrong and crosses and keys == values and self.kind == "transformer":
            self._say(causes.MEMORY_UNREAD, stage, "its keys and values are an earlier value", observed)
        elif wrong:
            detail = f"The {' and '.join(wrong)} of an attention come from the wrong tensor"
            self._say(causes.WRONG_INPUT, stage, detail, observed)

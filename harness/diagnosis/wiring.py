"""Give each stage its role, and judge how the stages are connected."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ..core.causes import NOTHING_KNOWN, UNEXPLAINED, UNREADABLE, Cause, Finding
from ..core.design import Design, Stage, wire
from ..core.formula import Attention, Form
from ..parts.cuts import Cuts
from ..parts.projection import canonical
from ..tracing.trace import ancestors
from . import connections as causes
from .blocks import WORDS, Walk, spelt
from .stages import Explained, Mix, mix_of

STANDARD = {"encoder": ["self", "ff"], "decoder": ["self", "cross", "ff"]}


class Irregular(Exception):
    """The stages form no layers that could be given roles."""


@dataclass
class Wiring:
    cuts: Cuts
    stages: list[Explained]
    kind: str | None = None
    findings: list[Finding] = field(default_factory=list)
    walks: dict[str, Walk] = field(default_factory=dict)
    output: Mix | None = None
    regular: bool = True

    def __post_init__(self) -> None:
        trace = self.cuts.trace
        self.live = set(ancestors([trace.output]))
        self.output = mix_of(self.cuts, self.stages, trace.output, canonical(trace.output, self.cuts.sizes))
        for number, stage in enumerate(self.stages):
            stage.name = f"{stage.part}.{number}"  # until it has a role
        try:
            self._read()
        except Irregular as reason:
            self.regular = False
            if reason.args:  # with the layout unknown, a connection cannot be called wrong
                self.findings = [UNREADABLE.seen(reason)]

    def site(self, stage: Explained) -> str:
        if stage.part == "cross":
            return "cross"
        return "self" if "x" in stage.sources[0][0].streams else "source"

    def design(self) -> Design | None:
        """What the module is meant to compute: its own stages and options, without its faults."""
        stages = [stage for stage in self.stages if stage.part != "activation"]
        if not self.regular or any(s.fit is None or None in s.slots.values() for s in stages):
            return None
        forms: dict[str, Form] = {stage.name: stage.fit.intended for stage in stages if stage.fit}
        for stage in stages:
            if isinstance(form := forms[stage.name], Attention):
                forms[stage.name] = replace(form, site=self.site(stage))
        if not any(finding.severity == "fault" for finding in self.findings):
            found = [Stage(s.name, forms[s.name], tuple(_named(mix) for mix in s.inputs)) for s in stages]
            return Design(tuple(found), _named(self.output))
        if self.kind == "attention":
            streams = [*self.cuts.trace.inputs]
            inputs = tuple({stream: 1.0} for stream in (streams + streams[-1:] * 2)[:3])
            return (
                Design((Stage("attention", forms["attention"], inputs),), {"attention": 1.0})
                if len(stages) == 1
                else None
            )
        layers = dict.fromkeys(stage.name.rpartition(".")[0] for stage in stages)
        ranked = [f"{layer}.{part}" for layer in layers for part in WORDS if f"{layer}.{part}" in forms] + [*forms]
        return wire(
            {name: forms[name] for name in ranked}, lambda layer: self.walks[layer.partition(".")[0]].norm_first
        )

    def _say(self, cause: Cause, stage: Explained, detail: str, observed: str) -> None:
        self.findings.append(replace(stage.finding(cause, detail, f"Observed: {observed}."), picture=None))

    def _read(self) -> None:
        stages = self._without_activations()
        if not any(stage.attends for stage in stages):
            raise Irregular(NOTHING_KNOWN)
        if strays := [node for node in self.cuts.strays if not any(node in s.cut.nodes for s in stages)]:
            raise Irregular(f"it uses a parameter in `{strays[0].op}`, which no Transformer stage does")
        if any(stage.part == "linear" for stage in stages):
            raise Irregular("a projection belongs to no attention and no feed-forward")
        sublayers = [stage for stage in stages if stage.part != "norm"]
        sides = self._lone(stages) if len(sublayers) == 1 else self._layers(stages)
        self._require_sums(stages)
        memory: Mix = {"memory": 1.0}
        for side, own in sides.items():
            encodes = side == "encoder" and len(sides) == 2
            crosses = [stage for stage in sublayers if stage.part == "cross"]
            end = self.output if not encodes else None
            if encodes and crosses and own[-1] in (crosses[0].inputs[1] or {}):
                end = crosses[0].inputs[1]
            walk = self._walk(side, own, {"memory" if encodes else "x": 1.0}, end)
            memory = walk.state if encodes else memory
        for stage in filter(lambda stage: stage.attends and stage.fit, sublayers):
            self._judge_inputs(stage, memory)

    def _without_activations(self) -> list[Explained]:
        """An activation on the main path is reported, and then read as if it were not there."""
        for stray in (stage for stage in self.stages if stage.part == "activation"):
            if stray.cut.nodes[0] in self.live and any(stage.attends for stage in self.stages):
                self._say(
                    causes.STRAY_ACTIVATION, stray, f"`{stray.cut.nodes[0].op}`", "it is on the way to the output"
                )
            for mix in filter(None, [self.output, *(mix for stage in self.stages for mix in stage.inputs)]):
                if stray in mix:
                    by = mix.pop(stray)
                    mix |= {term: by * factor for term, factor in (stray.inputs[0] or {}).items()}
        return [stage for stage in self.stages if stage.part != "activation"]

    def _lone(self, stages: list[Explained]) -> dict[str, list[Explained]]:
        self.kind = "attention"
        attention = next(stage for stage in stages if stage.attends)
        attention.name = "attention"
        if len(stages) > 2:
            raise Irregular("one attention has several norms around it")
        return {"attention": stages}

    def _layers(self, stages: list[Explained]) -> dict[str, list[Explained]]:
        two = "memory" in self.cuts.trace.inputs
        sides: dict[str, list[Explained]] = {"encoder": [], "decoder": []}
        for stage in stages:
            sides["decoder" if two and any("x" in node.streams for node, _ in stage.sources) else "encoder"].append(
                stage
            )
        sides = {side: own for side, own in sides.items() if own}
        for side, own in sides.items():
            self._name_sublayers(side, [stage for stage in own if stage.part != "norm"])
        self.kind = "transformer" if len(sides) == 2 else next(iter(sides))
        return sides

    def _name_sublayers(self, side: str, sublayers: list[Explained]) -> None:
        standard, parts = STANDARD[side], [stage.part for stage in sublayers]
        layers = parts.count("ff")
        if side == "decoder" and layers and parts == ["self", "self", "ff"] * layers:
            seconds = sublayers[1::3]
            if not any("memory" in node.streams for stage in seconds for node, _ in stage.sources):
                observed = "its keys and values come from the target"
                self._say(causes.MEMORY_UNREAD, seconds[0], "the second attention is another self-attention", observed)
                raise Irregular
            for stage in seconds:
                stage.part = "cross"
            parts = standard * layers
        if not layers or sorted(parts) != sorted(standard * layers):
            raise Irregular(f"its sublayers are {', '.join(WORDS[part] for part in parts[:9]) or 'missing'}")
        counts: Counter[str] = Counter()
        for stage in sublayers:
            stage.name = f"{side}.{counts[stage.part]}.{stage.part}"
            counts[stage.part] += 1
        if parts != standard * layers:
            order = ", ".join(WORDS[part] for part in parts[:6])
            self._say(causes.ORDER, sublayers[0], order, "that is the order in which they were called")

    def _require_sums(self, stages: list[Explained]) -> None:
        broken = next((stage for stage in stages if None in stage.inputs), None)
        if broken is None and self.output is not None:
            return
        if any(stage.cut.output is None or stage.fit is None for stage in stages) or self.kind == "attention":
            raise Irregular("a stage reads something other than a sum of inputs and earlier results")
        what = f"The input of {broken.name}" if broken else "The output"
        self._say(
            UNEXPLAINED, broken or stages[-1], f"{what} is no sum of earlier results", "all stages before it were read"
        )
        raise Irregular

    def _walk(self, side: str, stages: list[Explained], start: Mix, end: Mix | None) -> Walk:
        norms = [stage for stage in stages if stage.part == "norm"]
        gains = Counter(slot.start for norm in norms if (slot := norm.slots.get("weight")))
        if len(norms) > len(gains) >= len(stages) - len(norms):
            again = next(norm for norm in norms if (slot := norm.slots.get("weight")) and gains[slot.start] > 1)
            self._say(causes.NORM_REPEATED, again, "", f"{len(gains)} norms are called {len(norms)} times")
            raise Irregular

        def walk(first: bool) -> Walk:
            return Walk(self.cuts, stages, start, end, self.live, first, self.kind == "attention")

        chosen = min(map(walk, (False, True)), key=lambda each: each.cost)
        for norm, name in [(chosen.lead, f"{side}.input_norm"), (chosen.final, f"{side}.final_norm")]:
            if norm:
                norm.name = name
        for sublayer, norm in reversed(chosen.own_norm.items()):
            if norm and norm is not chosen.lead:
                norm.name = f"{sublayer.name}_norm"
        chosen = self.walks[side] = walk(chosen.norm_first)  # again, so that its findings use the roles
        missing = any(finding.cause is causes.NORM_MISSING for finding in chosen.findings)
        if missing and (chosen.spare or len(chosen.claimed) == len(chosen.sublayers) and (chosen.lead or chosen.final)):
            misplaced = [*chosen.spare, chosen.final or chosen.lead or norms[0]][0]
            self._say(causes.NORM_ORDER, misplaced, "", "there are enough norms, yet one block has none")
            raise Irregular
        if chosen.spare:
            raise Irregular("a block has more than one norm")
        self.findings += chosen.findings
        if self.kind == side != "attention" and len(chosen.sublayers) == len(STANDARD[side]) and not chosen.final:
            self.kind = f"{side}_layer"
        return chosen

    def _judge_inputs(self, stage: Explained, memory: Mix) -> None:
        query, keys, values = (mix or {} for mix in stage.inputs)
        observed = f"queries are {spelt(query)}, keys {spelt(keys)} and values {spelt(values)}"
        streams = self.cuts.trace.inputs
        if self.kind == "attention" and "memory" in streams:
            right = memory, {"value": 1.0} if "value" in streams else memory
        else:
            right = (memory, memory) if stage.part == "cross" else (query, query)
        if (keys, values) == right and (stage.part != "cross" or "x" in stage.sources[0][0].streams):
            return
        if (
            stage.part == "cross"
            and keys == values
            and self.kind == "transformer"
            and "x" in stage.sources[0][0].streams
        ):
            self._say(causes.MEMORY_UNREAD, stage, "its keys and values are an earlier value", observed)
            return
        if "x" not in stage.sources[0][0].streams and stage.part == "cross":
            detail = "The cross-attention takes its queries from the encoder"
            self.findings = [each for each in self.findings if each.cause is not causes.QUERY_EARLY]
        else:
            wrong = [
                name for name, mix, due in zip(("keys", "values"), (keys, values), right, strict=True) if mix != due
            ]
            detail = f"The {' and '.join(wrong)} of an attention come from the wrong tensor"
        self._say(causes.WRONG_INPUT, stage, detail, observed)


def _named(mix: Mix | None) -> dict[str, float]:
    return {term if isinstance(term, str) else term.name: by for term, by in (mix or {}).items()}

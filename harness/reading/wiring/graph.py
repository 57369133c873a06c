"""Which weighted sum of inputs and earlier parts feeds each part."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from ...tracing.graph import Node, ancestors
from ..parts.axes import canonical
from ..parts.cuts import Cuts
from ..parts.fit import roundest
from ..parts.part import Part, Sort

Mix = dict[Part | str, float]


@dataclass(frozen=True)
class Graph:
    cuts: Cuts
    inputs: Mapping[Part, Sequence[Mix | None]]  # None where it is no such sum
    output: Mix | None
    live: frozenset[Node]  # what the output is computed from
    output_norms: Mapping[Part, Part] = field(default_factory=dict)  # by sublayer; the sums then name the sublayer

    def input(self, part: Part) -> Mix:
        return self.inputs[part][0] or {}

    @property
    def mixes(self) -> list[Mix]:
        return [mix for mix in (self.output, *(mix for own in self.inputs.values() for mix in own)) if mix]

    def is_live(self, part: Part) -> bool:
        return part.cut.nodes[-1] in self.live

    def sum_node(self, sublayer: Part) -> Node | None:
        """The call that adds a sublayer's result to something."""
        stage = self.output_norms.get(sublayer, sublayer).cut
        return next(
            (node for node, origins in self.cuts.origins.items() if stage in origins and len(origins) > 1), None
        )

    def are_branches(self, first: Part, second: Part) -> bool:
        """They are of one sort, and read the same state of the main path, each through a norm or not."""

        def state(stage: Part) -> Mix:
            term, *others = self.input(stage) or [""]
            return self.input(term if isinstance(term, Part) and term.sort is Sort.NORM and not others else stage)

        return first.sort is second.sort and alike(state(first), state(second))

    def without(self, part: Part) -> "Graph":
        """As if a part passed its input on unchanged."""

        def changed(mix: Mix | None) -> Mix | None:
            if not mix or part not in mix:
                return mix
            passed = {term: mix[part] * by for term, by in self.input(part).items()}
            return {term: by for term, by in mix.items() if term is not part} | passed

        inputs = {each: [*map(changed, own)] for each, own in self.inputs.items() if each is not part}
        return replace(self, inputs=inputs, output=changed(self.output))


def graph_of(cuts: Cuts, parts: list[Part]) -> Graph:
    by_cut, output = {part.cut: part for part in parts}, cuts.flow.trace.output

    def mix_of(node: Node, value: Tensor | None) -> Mix | None:
        mix = cuts.mix(node, value) or {}
        return {term if isinstance(term, str) else by_cut[term]: roundest(by) for term, by in mix.items()} or None

    inputs = {part: [mix_of(*source) for source in part.sources] for part in parts}
    return Graph(cuts, inputs, mix_of(output, canonical(output, cuts.flow.sizes)), frozenset(ancestors([output])))


def with_output_norms_folded(graph: Graph) -> Graph:
    """A norm that reads one sublayer alone, and is only ever added to something, counts as a part of it."""
    for norm in [part for part in graph.inputs if part.sort is Sort.NORM]:
        (sublayer, *others), uses = graph.input(norm) or [None], [mix for mix in graph.mixes if norm in mix]
        alone = isinstance(sublayer, Part) and sublayer.sort is not Sort.NORM and not others
        if alone and uses and all(len(mix) > 1 for mix in uses) and sum(sublayer in mix for mix in graph.mixes) == 1:
            assert isinstance(sublayer, Part)
            graph = replace(graph.without(norm), output_norms={**graph.output_norms, sublayer: norm})
    return graph


def ratio(mix: Mix, other: Mix) -> float | None:
    """The factor that turns the other sum into this one, if there is one."""
    if mix.keys() != other.keys() or not mix:
        return None
    first, *rest = (mix[term] / by for term, by in other.items())
    return roundest(first, 1e-8) if all(math.isclose(each, first, rel_tol=1e-7) for each in rest) else None


def alike(mix: Mix, other: Mix) -> bool:
    return mix == other or ratio(mix, other) == 1

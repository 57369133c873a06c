"""Sort the sublayers into an encoder and a decoder, and into layers."""

from collections import Counter

from ...core.role import Role
from ..parts.part import Part, Sort
from .graph import Graph, Mix

STANDARD = {"encoder": [Sort.SELF, Sort.FF], "decoder": [Sort.SELF, Sort.CROSS, Sort.FF]}
SPELLING = {Sort.SELF: "self", Sort.CROSS: "cross", Sort.FF: "ff", Sort.CONVOLUTION: "convolution"}
# The layers of Macaron Net, and of the Conformer with or without its first feed-forward.
OTHER_LAYERS = [
    [Sort.FF, Sort.SELF, Sort.FF],
    [Sort.FF, Sort.SELF, Sort.CONVOLUTION, Sort.FF],
    [Sort.FF, Sort.CONVOLUTION, Sort.SELF, Sort.FF],
    [Sort.SELF, Sort.CONVOLUTION, Sort.FF],
]


def sides_of(graph: Graph) -> dict[str, list[Part]]:
    """With one input, a decoder begins where a later stage goes back to that input and then attends twice a layer."""
    stages = list(graph.inputs)
    if "memory" in graph.cuts.flow.trace.inputs:
        decoder = [stage for stage in stages if any("x" in node.streams for node, _ in stage.sources)]
    else:
        sorts = [stage.sort for stage in stages]
        starts = [n for n, stage in enumerate(stages) if Sort.FF in sorts[:n] and graph.input(stage) == {"x": 1.0}]
        decoder = stages[starts[0] :] if starts else []
        decoder = decoder if _is_decoder(decoder) else []
    sides = {"encoder": [stage for stage in stages if stage not in decoder], "decoder": decoder}
    return {side: own for side, own in sides.items() if own}


def _is_decoder(stages: list[Part]) -> bool:
    sorts = [stage.sort for stage in stages if stage.sort is not Sort.NORM]
    return bool(sorts) and sorts == [Sort.SELF, Sort.SELF, Sort.FF] * sorts.count(Sort.FF)


def intended_sorts(side: str, sublayers: list[Part]) -> list[Sort]:
    """In a decoder, the second of two self-attentions stands where the cross-attention belongs."""
    if side == "decoder" and _is_decoder(sublayers):
        return STANDARD[side] * (len(sublayers) // 3)
    return [sublayer.sort for sublayer in sublayers]


def in_order(graph: Graph, stages: list[Part]) -> list[Part]:
    """A feed-forward that runs beside an attention may be computed first, and still counts as the second."""

    def own_norm(sublayer: Part) -> list[Part]:
        return [term for term in graph.input(sublayer) if isinstance(term, Part) and term.sort is Sort.NORM][:1]

    def reads(sublayer: Part) -> Mix:
        return graph.input([*own_norm(sublayer), sublayer][0])

    stages, sublayers = list(stages), [stage for stage in stages if stage.sort is not Sort.NORM]
    for first, second in zip(sublayers[::2], sublayers[1::2], strict=False):
        if (first.sort, second.sort) == (Sort.FF, Sort.SELF) and reads(first) == reads(second):
            moved = [*(norm for norm in own_norm(first) if norm not in own_norm(second)), first]
            stages = [stage for stage in stages if stage not in moved]
            stages[stages.index(second) + 1 : stages.index(second) + 1] = moved
    return stages


def roles_of(side: str, sublayers: list[Part], sorts: list[Sort]) -> dict[Part, Role]:
    counts: Counter[Sort] = Counter()
    roles = {}
    for sublayer, sort in zip(sublayers, sorts, strict=True):
        roles[sublayer] = Role(side, counts[sort], SPELLING[sort])
        counts[sort] += 1
    return roles


def other_roles(side: str, sublayers: list[Part]) -> dict[Part, Role]:
    """Empty unless all layers have one of the other layouts."""
    sorts = [sublayer.sort for sublayer in sublayers]
    layout = next((each for each in OTHER_LAYERS if sorts == each * sorts.count(Sort.SELF)), [])
    names = ["early_ff" if sort is Sort.FF and not number else SPELLING[sort] for number, sort in enumerate(layout)]
    numbered = enumerate(sublayers if layout else ())
    return {each: Role(side, number // len(names), names[number % len(names)]) for number, each in numbered}

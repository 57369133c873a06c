"""Reshapes on the main path that move vectors to other rows or positions."""

from collections.abc import Iterator

import torch

from ...core.causes import Finding
from ...tracing.graph import ancestors
from ...tracing.ops import RESHAPES
from ...tracing.trace import Trace
from ..parts.axes import canonical
from ..parts.feedforward.experts_cut import ExpertsCut
from ..parts.part import Part
from ..parts.places import in_order, labels_of
from .causes import MISPLACED, SCRAMBLED


def scrambled(trace: Trace, parts: list[Part]) -> Iterator[Finding]:
    sizes = trace.case.sizes
    inside = [part for part in parts if part.attends or isinstance(part.cut, ExpertsCut) or not part.found.is_whole]
    attending = {node.place for part in inside for node in part.cut.nodes}
    for node in ancestors([trace.output]):
        if node.op not in RESHAPES or not node.streams or node.place in attending or sizes.batch == 1:
            continue
        (before, *_), shape = node.parents, node.value.shape
        lengths = (sizes.length, sizes.memory_length)
        swaps = {(a, b) for length in lengths for a, b in ((sizes.batch, length), (length, sizes.batch))}
        mixed = before.value.shape[:2] in swaps and shape[:1] == before.value.shape[1:2]
        axes = [[size for size in each if size > 1] for each in (before.value.shape, shape)]
        are_scores = min(map(len, axes)) > 3  # a band of scores is skewed that way on purpose
        mixed |= axes[0] != axes[1] and sorted(axes[0]) == sorted(axes[1]) and not are_scores
        if not mixed and shape[-1:] == before.value.shape[-1:] and shape[:2] in swaps:
            old, new = canonical(before, sizes), canonical(node, sizes)
            mixed = old is not None and new is not None and old.shape == new.shape and not torch.equal(old, new)
        if mixed:
            evidence = "Observed: it moves vectors to other rows and positions."
            yield SCRAMBLED.seen(f"{list(before.value.shape)} to {list(shape)}", evidence, [node.place])


def misplaced(trace: Trace) -> Iterator[Finding]:
    """A sum of vectors from two places, or an output in another order. Its cause is the latest roll, if any."""
    output, nodes = trace.output, ancestors([trace.output])
    sums = (node for node in nodes if node.op == "add" and len(node.sources) == 2)
    pairs = [(node, labels_of(node.sources[0]), labels_of(node.sources[1])) for node in sums]
    pairs.append((output, labels_of(output), in_order(*output.value.shape[:2])[..., None].expand_as(output.value)))
    for node, one, other in pairs:
        if one is None or other is None or one.shape != other.shape or torch.equal(one, other):
            continue
        if torch.equal(one.flatten().sort().values, other.flatten().sort().values):
            rolls = [each for each in nodes if each.op == "roll" and each.index < node.index]
            yield MISPLACED.seen("", "Observed by following each vector's position.", [[node, *rolls][-1].place])
            return

"""Read an attention step by step. Each is explained from its own traced input to its own output, so faults add."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ....core.case import SITES, blocked
from ....core.causes import OTHER_DESIGN, UNEXPLAINED
from ....core.compare import COARSE, difference
from ....core.formula import Attention
from ....core.weights import Slot
from ....tracing.graph import Node, between, parameters_of, replay
from ....tracing.ops import KEEPS_VALUES
from ..flow import Flow
from ..part import Deviation, Found, Part, Sort, Unknown, fault, unknown
from ..projection import Projection
from ..slots import vector_slot
from .added import without_added_positions
from .bias import read_bias
from .cut import AttentionCut
from .features import Features, read_features
from .grid import Weighing
from .mask import Hiding, hiding_of, read_built_in
from .merge import GAIN, SCALE_LATE, VALUES_SCALED
from .packing import read_packing, source_of
from .relative import has_relative_term, read_relative
from .scores import TEMPERATURES, Temperatures, describe_cap, judge_scale, read_scoring, read_temperatures
from .softmax import CANCELLED, learned_keys, read_softmax

# What a step that cannot be read may raise, besides saying so.
MISREAD = Unknown, RuntimeError, IndexError, ValueError, KeyError, StopIteration
BY_FACTOR = "Confirmed: that factor reproduces this step."
PLAIN_OPS = {"matmul", "einsum", "softmax", "add", "sub", "mul", "div", "pow", "square", "masked_fill", "where", "abs"}


@dataclass(frozen=True)
class Inside:
    """What later probes need to know of an attention."""

    features: Features
    weighing: Weighing
    hiding: Hiding
    scale: float
    cap: float | None


def read_attention(flow: Flow, cut: AttentionCut, scalars: Collection[int]) -> Part:
    """`scalars` are the numbers that the module states it takes the root of, to scale its scores."""
    try:
        features = read_features(flow, cut)
        found = features.found + read_packing(cut, features.projected, features.merged)
        sources = [source_of(cut, features.projected[name]) for name in "qkv"]
    except MISREAD as error:
        firsts = [cut.latents[each].down if each in cut.latents else each for each in cut.firsts]
        return _part(cut, [firsts[0], firsts[-1], firsts[-1]], _unknown(error, cut.core))
    part = without_added_positions(flow, _part(cut, sources, found))
    found = part.found
    extra = zip(("k.extra", "v.extra"), learned_keys(cut), strict=False)
    found += Found(slots={role: vector_slot(node) for role, node in extra})
    inside = None
    if features.layout.weighing:
        inside, more = _read_weighing(flow, part, features, features.layout.weighing, scalars)
        found += more
    form = replace(Attention(site_of(part), features.heads, steps=found.steps), **found.fields)
    return _confirmed(flow, replace(part, form=form, found=found, inside=inside))


def site_of(part: Part) -> str:
    if part.sort is Sort.CROSS:
        return "cross"
    return "self" if "x" in part.sources[0][0].streams else "source"


def _part(cut: AttentionCut, firsts: list[Projection], found: Found) -> Part:
    query, *others = (first.source.streams for first in firsts)
    crosses = "x" in query and not any("x" in streams for streams in others)
    return Part(cut, Sort.CROSS if crosses else Sort.SELF, [(each.source, each.x) for each in firsts], None, found)


def _unknown(error: Exception, nodes: list[Node]) -> Found:
    return unknown(error if isinstance(error, Unknown) else "an attention of its own", nodes)


def _attempt(read: Callable[[], Found], nodes: list[Node]) -> Found:
    """A step that cannot be read leaves the others to be read."""
    try:
        return read()
    except MISREAD as error:
        return _unknown(error, nodes)


def _read_weighing(
    flow: Flow, part: Part, features: Features, weighing: Weighing, scalars: Collection[int]
) -> tuple[Inside | None, Found]:
    cut, layout = part.cut, features.layout
    assert isinstance(cut, AttentionCut)
    nodes = [*weighing.scoring.nodes] or [cut.sites[0].score]
    try:
        temperatures = read_temperatures(weighing)
        factor, cap = read_scoring(weighing) if temperatures is None else (layout.q.width**-0.5 / features.scale, None)
        hiding = hiding_of(weighing, factor or 1.0, cap.limit if cap else None)
    except MISREAD as error:
        return None, _unknown(error, nodes)
    found = describe_cap(cap, nodes)
    if temperatures is not None and factor:
        slots, facts = {"temperatures": Slot((temperatures / factor,))}, {"scale": "a learnt factor for each head"}
        found += Found([Deviation(TEMPERATURES, nodes=nodes)], steps=(Temperatures(),), slots=slots, facts=facts)
    if layout.along_sentence:
        given = blocked(flow.trace.case.bias(site_of(part)))
        given = given if given.shape[2:] == hiding.resting.shape[2:] else given.new_zeros(())
        found += _attempt(partial(read_built_in, hiding, given, weighing), nodes)
        relative = partial(read_relative, cut, features, weighing, ~hiding.hidden, (factor or 1.0) * features.scale)
        found += _attempt(relative if has_relative_term(cut) else partial(read_bias, flow, weighing, hiding), nodes)
    found += _attempt(partial(_read_factors, part, features, weighing, hiding, factor, scalars), nodes)
    inside = Inside(features, weighing, hiding, factor or 1.0, cap.limit if cap else None)
    return inside if layout.along_sentence else None, found


def _read_factors(
    part: Part, features: Features, weighing: Weighing, hiding: Hiding, factor: float | None, scalars: Collection[int]
) -> Found:
    """The softmax, and the constants before and after it."""
    cut, head = part.cut, features.layout.q.width
    assert isinstance(cut, AttentionCut)
    found, weights_sum = read_softmax(cut, weighing, hiding, int((~features.layout.k.real[0]).sum()))
    gain, after = weights_sum * features.gain, between(weighing.logits.nodes, [cut.last.source])
    if factor is None:
        return found
    factor *= math.log(2) if any(node.op == "exp2" for node in weighing.normalising.nodes) else 1
    scale = factor * features.scale
    if math.isclose(scale, 1) and math.isclose(gain, head**-0.5, rel_tol=1e-6) and head > 1:
        return found + Found([Deviation(SCALE_LATE, "", {"scale": 1.0, "gain": gain}, after, BY_FACTOR)])
    if not math.isclose(gain, 1, rel_tol=1e-6):
        found += _judge_gain(gain, weights_sum, after)
    before = between([first.node for first in cut.firsts], weighing.logits.nodes)
    scaling = [node for node in before if node.op in ("mul", "div") and _has_one_number(node)] or [cut.sites[0].score]
    queried = part.sources[0][1]
    width = 0 if queried is None else queried[0, 0].numel()
    meant = features.unit_length or any(math.isclose(scale, each**-0.5) for each in scalars)
    return found + judge_scale(scale, weighing.products.shape, head, width, meant, scaling)


def _judge_gain(gain: float, weights_sum: float, after_softmax: list[Node]) -> Found:
    """On the values it is one more multiplier. After the softmax it is a dropout's rescaling, or a stray scale."""
    scaled_late = any(node.op in ("mul", "div") and _has_one_number(node) for node in after_softmax)
    if gain < 0 or scaled_late or not math.isclose(weights_sum, 1, rel_tol=1e-6):
        return Found([Deviation(GAIN, f"{gain:.4g}", {"gain": gain}, after_softmax, BY_FACTOR)])
    scaled = Deviation(VALUES_SCALED, f"{gain:.4g}", None, after_softmax)
    return Found([scaled], {"gain": gain}, facts={"gain": f"values times {gain:.4g}"})


def _has_one_number(node: Node) -> bool:
    return all(parent.size == 1 for parent in node.parents if not parent.streams) and len(node.sources) == 1


def _confirmed(flow: Flow, part: Part) -> Part:
    """The steps, put together, must give what the module gave."""
    found, cut = part.found, part.cut
    assert isinstance(part.form, Attention) and isinstance(cut, AttentionCut) and cut.output is not None
    weights = {role: slot.read() for role, slot in found.slots.items()}
    bias = flow.trace.case.bias(part.form.site)
    try:
        expected = part.form(weights, [x for _, x in part.sources if x is not None], bias)
    except MISREAD:
        expected = cut.output.new_full(cut.output.shape, torch.nan)
    padding = flow.trace.case.padding.get(SITES[part.form.site][0])
    real = expected.new_ones(expected.shape[:2], dtype=torch.bool) if padding is None else ~blocked(padding)
    error = difference(expected[real], cut.output[real]) if expected.shape == cut.output.shape else math.inf
    picture = (expected[0], cut.output[0]) if expected.isfinite().all() and found.faults else None
    found += _without_role(cut, found) if found.is_whole and not found.faults else Found()
    if found.is_whole and not found.faults:
        found += Found(error=error) if error <= COARSE else unknown("steps that are put together in a way of their own")
    if found.is_whole:
        return replace(part, found=found, picture=picture)
    if _is_plain(cut, found):
        kept = [each for each in found.deviations if each.cause is not OTHER_DESIGN]
        unexplained = Deviation(UNEXPLAINED, "An attention differs from the formula", None, found.deviations[-1].nodes)
        return replace(part, found=replace(found, deviations=[*kept, unexplained]), picture=picture)
    return replace(part, form=None, found=found)


def _without_role(cut: AttentionCut, found: Found) -> Found:
    """A parameter that the formula does without either cancels out, or was mistaken for a constant."""
    held = {id(each) for slot in found.slots.values() for each in slot.parameters}
    if not all(slot.writable for slot in found.slots.values()):
        return Found()
    for node in cut.core:
        for root in (root for each in node.parents if each.weighty for root in parameters_of(each)):
            if id(root.parameter) not in held and not _is_table_of_sines(root.value):
                moved = replay(cut.last.source, {root: root.value + torch.rand_like(root.value)})
                if difference(moved, cut.last.source.value) > 1e-9:
                    return unknown("further parameters inside attention", [node])
                return fault(CANCELLED, "", [node], "Observed: other values for it give the same output.")
    return Found()


def _is_table_of_sines(value: Tensor) -> bool:
    """A frozen one is not randomised, so it still holds cos(0)."""
    return value.ndim > 1 and float(value.abs().max()) == 1


def _is_plain(cut: AttentionCut, found: Found) -> bool:
    """Whether nothing hints at a design: a softmax, simple arithmetic on the scores, and no further tensors."""
    way = between([site.score for site in cut.sites], [site.shares for site in cut.sites])
    others = [parent for node in way for parent in node.parents if parent not in way and parent.op not in PLAIN_OPS]
    simple = all(node.op in PLAIN_OPS | KEEPS_VALUES for node in way if node.is_real)
    constant = all(not each.is_real or (not each.weighty and len(each.value.unique()) == 1) for each in others)
    designs = [each for each in found.deviations if each.cause.severity == "variant"]
    in_scores = all({*each.nodes} <= {*way} and each.nodes for each in found.deviations if each.cause is OTHER_DESIGN)
    return any(node.op == "softmax" for node in way) and simple and constant and in_scores and not designs

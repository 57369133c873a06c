"""Which projected features each head works with, and what is done to them before and after the two products."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....tracing.graph import Node, between
from ....tracing.origins import Origins
from ..flow import Flow
from ..norm.cut import NormCut, find_norms
from ..part import Found, Unknown, fault
from . import groups, rotary_causes
from .cut import AttentionCut
from .heads import OBSERVED, POOLED, SPLIT
from .layout import Layout, read_layout
from .merge import MERGE, Merging, measure_merge, merged_features
from .operands import Rows, coordinates, measure
from .packing import feeding
from .qk_norm import is_clip, read_clip, read_head_norm
from .rotary import Turned, read_rotary
from .softmax import WEIGHTED_SUM


@dataclass(frozen=True)
class Features:
    layout: Layout
    heads: int
    projected: dict[str, Tensor]  # for q, k, v and any gate, in the formula's order
    merged: Tensor  # where each of the heads' results stands in the output projection's input
    scale: float  # on the products, from what is done to queries and keys
    gain: float  # on the result, from what is done to the values and to their sums
    found: Found
    unit_length: bool = False  # whether queries are scaled to a length that does not grow with their width
    key_of: tuple[int, ...] = ()
    value_of: tuple[int, ...] = ()


def read_features(flow: Flow, cut: AttentionCut) -> Features:
    operands = [node for site in cut.sites for node in (*flow.inputs(site.score), site.values)]
    way = [node for node in between([first.node for first in cut.firsts], operands) if node in flow.live]
    norms, clips = find_norms(flow, way), list(filter(is_clip, way))
    clips = [node for node in clips if all(node not in norm.nodes for norm in norms)]
    skipped = cut.unbiased | {norm.end: norm.source for norm in norms} | {node: node.parents[0] for node in clips}
    layout = read_layout(flow, cut, skipped)
    merging = measure_merge(flow, cut)
    found = merging.found if isinstance(merging, Merging) else merging
    found += _problems(cut, layout, way)
    merged: Tensor | str = ""
    if isinstance(merging, Merging) and layout.places is not None and layout.weighing:
        merged = merged_features(merging, layout.places, layout.weighing.shares.shape[1], layout.heads is not None)
        found += fault(MERGE, merged, merging.nodes, OBSERVED) if isinstance(merged, str) else Found()
    if layout.heads is None or layout.values is None:
        return _as_intended(cut, layout, found)
    crosses = layout.q.position.max() != layout.k.position.max()
    turned = read_rotary(layout.heads.queries, layout.heads.keys, _turning(way, cut), bool(crosses))
    features = _in_order(cut, layout, turned, merged, merging, way)
    before = _before_products(cut, features, turned, norms, clips, skipped)
    after = replace(found, steps=()) + features.found + before.found + Found(steps=found.steps)
    return replace(before, found=after)


def _problems(cut: AttentionCut, layout: Layout, way: list[Node]) -> Found:
    found, site = Found(), cut.sites[0]
    rotated = layout.q.columns.mixes and len(layout.q.columns.index[0, -1].unique()) > layout.q.width
    for cause, detail in layout.problems:
        if rotated and cause is SPLIT:
            return fault(rotary_causes.ACROSS_HEADS, "", _turning(way, cut), OBSERVED)
        found += fault(cause, detail, [site.gather] if cause is WEIGHTED_SUM else [*way, site.score], OBSERVED)
    if layout.pooled:
        cause = groups.SUMMED if len(layout.k.features) < len(layout.q.features) else POOLED
        found += fault(
            cause, layout.pooled, [site.score, *between([site.score], [site.shares])], "Observed in the trace."
        )
    if layout.v.columns.mixes:
        found += fault(
            rotary_causes.ON_VALUES, "", between([each.node for each in cut.firsts], [site.values]), OBSERVED
        )
    return found


def _turning(way: list[Node], cut: AttentionCut) -> list[Node]:
    tables = [
        node for node in way if any(each.size > 1 and not (each.streams or each.weighty) for each in node.parents)
    ]
    return tables or way or [cut.sites[0].score]


def _as_intended(cut: AttentionCut, layout: Layout, found: Found) -> Features:
    """Where the heads are mixed up, the projections are taken as they stand."""
    q, k, v = (rows.features for rows in (layout.q, layout.k, layout.v))
    width = layout.q.width
    found += Found(fields={"key_heads": len(k) // width} if len(k) < len(q) else {})
    found += Found(facts={"positions": "rotary"} if layout.q.columns.mixes else {})
    merged, scale = torch.arange(cut.last.rows.shape[-1]), _factor(layout.q) * _factor(layout.k)
    return Features(layout, max(len(q) // width, 1), {"q": q, "k": k, "v": v}, merged, scale, 1.0, found)


def _factor(rows: Rows) -> float:
    return float(rows.columns.factor[rows.real][0, 0].norm())


def _in_order(
    cut: AttentionCut, layout: Layout, turned: Turned, merged: Tensor | str, merging: Merging | Found, way: list[Node]
) -> Features:
    assert layout.values is not None
    values, order = layout.values.sort(1)
    if layout.v.columns.mixes:
        values = torch.stack([layout.v.columns.index[n, -1].unique() for n in range(len(layout.v.real))])
        values = values[(values[None] == layout.values[:, None, :1]).any(-1).long().argmax(1)]
    first, found = groups.read_groups(turned.queries, turned.keys, values, way)
    projected = {"q": turned.queries, "k": turned.keys[first], "v": values[first]}
    gain = _factor(layout.v) if not layout.v.columns.mixes else 1.0
    if isinstance(merged, str) or not isinstance(merging, Merging):
        merged = torch.arange(cut.last.rows.shape[-1])
    else:
        merged, gain = merged.gather(1, order).flatten(), gain * float(merging.origins.factor[0, 0, 0, 0])
        projected |= {} if merging.gates is None else {"gate": merging.gates[merged]}
    found += _judge_unused(cut, projected, way)
    key_of, value_of = (tuple(groups.numbered(each).tolist()) for each in (turned.keys, values))
    return Features(layout, len(values), projected, merged, turned.scale, gain, found, False, key_of, value_of)


def _judge_unused(cut: AttentionCut, projected: dict[str, Tensor], way: list[Node]) -> Found:
    (keys, *others), width = feeding(cut, projected["k"]), projected["k"].shape[1]
    alone = not others and all(keys not in feeding(cut, projected[name]) for name in "qv")
    used = len(projected["k"].unique())
    if alone and used < keys.width < 3 * used * len(projected["q"]) and keys.width < projected["q"].numel():
        return fault(groups.UNEVEN, f"{used // width} of {keys.width // width} are read", way, OBSERVED)
    return Found()


def _before_products(
    cut: AttentionCut,
    features: Features,
    turned: Turned,
    norms: list[NormCut],
    clips: list[Node],
    skipped: dict[Node, Node],
) -> Features:
    """The norms, the clips and the rotation, in the order in which they fall."""
    ends = [*(norm.source for norm in norms), *(node.parents[0] for node in clips)]
    sources = _at_first_position(cut, measure(cut, ends, skipped)) if ends else []
    steps: list[tuple[bool, float, Found]] = [(True, -1, turned.found)]  # after the rotation or not, and the order
    scale, gain, unit_length = features.scale, features.gain, False
    for name in "qkv":
        own = features.projected[name]
        touching = [n for n, (source, _) in enumerate(sources) if bool(torch.isin(own, source.index).any())]
        steps += [
            (sources[n][1], ends[n].index, read_clip(name, clips[n - len(norms)])) for n in touching if n >= len(norms)
        ]
        if chosen := [n for n in touching if n < len(norms)]:
            found = read_head_norm(name, [norms[n] for n in chosen], [sources[n][0] for n in chosen], own)
            steps.append((sources[chosen[0]][1], ends[chosen[0]].index, found))
            lost = float(sources[chosen[0]][0].factor.abs().max())  # a norm undoes any factor before it
            scale, gain = (scale, gain / lost) if name == "v" else (scale / lost, gain)
            unit_length |= norms[chosen[0]].by_length
    found = sum((each for *_, each in sorted(steps, key=lambda step: step[:2])), Found())
    return replace(features, scale=scale, gain=gain, found=found, unit_length=unit_length)


def _at_first_position(cut: AttentionCut, measured: Sequence[Origins]) -> list[tuple[Origins, bool]]:
    """Each with features for origins, none past the first position, where nothing has turned; and whether it turns."""
    _, position, feature = coordinates(cut)
    found = []
    for each in measured:
        first = (position[each.index] == 0) & (each.index >= 0)
        if not first.any():
            raise Unknown("a norm on something other than its queries, keys or values")
        found.append((Origins(feature[each.index].masked_fill(~first, -1), each.factor * first), each.mixes))
    return found

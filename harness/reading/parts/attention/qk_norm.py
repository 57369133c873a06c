"""Norms and clips on the projected queries, keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....core.causes import design
from ....core.formula import Norm, Step, Weights, merge_heads, split_heads, within
from ....core.weights import Slot
from ....tracing.graph import Node
from ....tracing.origins import Origins
from ..norm.cut import NormCut
from ..norm.read import gain_convention, name_of_norm, read_inner_norm
from ..part import Deviation, Found, unknown
from ..slots import slot_of

WORDS = {"q": "queries", "k": "keys", "v": "values"}
QK_NORM = design("attention.qk-norm", "A norm falls on the projected {queries, keys or values}.")
CLIPPED = design("attention.clipped", "The projected {queries, keys and values are clipped}.", at=("clamp",))


@dataclass(frozen=True)
class HeadNorm(Step):
    """Its gain and bias are [feature] if all heads share them, and otherwise [head, 1, feature]."""

    name: str
    norm: Norm
    per_head: bool = True  # or over all heads at once

    def on_heads(self, weights: Weights, name: str, heads: Tensor) -> Tensor:
        if name != self.name:
            return heads
        own = within(weights, f"{name}_norm")
        standard = (
            self.norm({}, heads) if self.per_head else split_heads(self.norm({}, merge_heads(heads)), heads.shape[1])
        )
        return standard * own.get("weight", 1.0) + own.get("bias", 0.0)


@dataclass(frozen=True)
class Clip(Step):
    name: str
    low: float | None
    high: float | None

    def on_heads(self, weights: Weights, name: str, heads: Tensor) -> Tensor:
        return heads.clamp(self.low, self.high) if name == self.name else heads


def is_clip(node: Node) -> bool:
    return node.op == "clamp" and len(node.parents) == 1


def read_clip(name: str, node: Node) -> Found:
    step = Clip(name, node.argument(1, "min"), node.argument(2, "max"))
    deviation = Deviation(CLIPPED, f"features are clipped at {step.high}", None, [node])
    return Found([deviation], steps=(step,), facts={"clip": f"projections clipped at {step.high}"})


def read_head_norm(name: str, norms: Sequence[NormCut], sources: Sequence[Origins], features: Tensor) -> Found:
    """`sources` holds the projected features that each norm's entries are, and `features` [head, feature] the heads'.

    There is one norm, or one for each head.
    """
    form, found = read_inner_norm(norms[0])
    width = norms[0].source.value.shape[-1]
    if form is None or width not in (features.shape[1], features.numel()):
        return found if found.deviations else unknown("a norm on a part of each head", norms[0].nodes)
    slots = {}
    for part, nodes in ("weight", [norm.gain for norm in norms]), ("bias", [norm.bias for norm in norms]):
        if given := [(node, norm, own) for node, norm, own in zip(nodes, norms, sources, strict=True) if node]:
            slots[f"{name}_norm.{part}"] = _by_feature(given, features)
    step = HeadNorm(name, form, width == features.shape[1])
    words = f"{name_of_norm(form)} on the {WORDS[name]}" + " of all heads at once" * (not step.per_head)
    deviation = Deviation(QK_NORM, "queries and keys" if name != "v" else "values", None, norms[0].nodes)
    conventions = gain_convention(slots.get(f"{name}_norm.weight"))
    return found + Found(
        [deviation], steps=(step,), slots=slots, facts={f"{name} norm": words}, conventions=conventions
    )


def _by_feature(given: Sequence[tuple[Node, NormCut, Origins]], features: Tensor) -> Slot:
    """A gain's entries, in the order of the features that they fall on."""

    def arranged(positions: list[Tensor]) -> Tensor:
        of_feature = torch.full((int(features.max()) + 2,), -1)
        for index, (_, norm, source) in zip(positions, given, strict=True):
            taken = source.index.gather(1, source.factor.abs().argmax(1, keepdim=True))[:, 0]
            of_feature[taken.clamp(max=len(of_feature) - 1)] = index.expand(norm.end.value.shape).flatten()
        index = of_feature[features]
        return index[0] if bool((index == index[0]).all()) else index[:, None]

    return Slot.joined([slot_of(node) for node, _, _ in given], arranged)

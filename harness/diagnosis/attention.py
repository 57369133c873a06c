"""Explain an attention: find the packing, head count and formula that turn its projections into its result."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.compare import difference
from ..core.formula import Attention, append, causal, causal_from_the_end
from ..parts.cuts import STATISTICS, WHOLE_NORMS, Cuts, Sublayer
from ..parts.packing import Packing, packings
from ..tracing.trace import WEIGHS, Node
from ..wiring.ends import is_product
from . import scores
from .fit import Deviation, Fit, best, changed, solve, together, ways
from .masking import INVERTED

ANY_SCALE = tuple(2.0 ** (power / 2) for power in range(-20, 11))
ANY_FILL = (-20.0, -10.0, -5.0, -2.0, -1.0, -0.1, -1e-4, -1e-6, -1e-9, -1e-12, 0.0, 1e-12, 1e-9, 1e-6, 1.0, 10.0, 1e9)
Error = Callable[[Attention], float]


@dataclass(frozen=True)
class Heads:
    """One reading of an attention's tensors."""

    packing: Packing
    q: Tensor
    k: Tensor
    v: Tensor
    merged: Tensor

    @classmethod
    def of(cls, cut: Sublayer, packing: Packing) -> "Heads":
        q, k, v, merged = packing.take(cut)
        if extra := extra_keys(cut):
            k, v = append(k, extra["k"].value), append(v, extra["v"].value)
        return cls(packing, q, k, v, merged)

    def by(self, form: Attention, bias: Tensor) -> Tensor | None:
        """None where the formula has no shape at these sizes."""
        try:
            return form.context(self.q, self.k, self.v, bias)
        except RuntimeError:
            return None

    def error(self, form: Attention, bias: Tensor, rows: Tensor | None = None) -> float:
        """At all queries, or at the chosen `rows` [batch, query]."""
        expected = self.by(form, bias)
        if expected is None or expected.shape != self.merged.shape:
            return math.inf
        return difference(expected, self.merged) if rows is None else difference(expected[rows], self.merged[rows])


def no_mask(cut: Sublayer, packing: Packing) -> Tensor:
    q, k, _ = (source.x for source in packing.sources(cut))
    return q.new_zeros(len(q), 1, q.shape[1], k.shape[1])


def _packed(cut: Sublayer) -> Node | None:
    return next((node for node in cut.core if node.op == "multi_head_attention_forward"), None)


def extra_keys(cut: Sublayer) -> dict[str, Node]:
    """torch's add_bias_kv."""
    node = _packed(cut)
    return {role: node.kwargs[f"bias_{role}"] for role in "kv"} if node and node.kwargs["bias_k"] else {}


def head_counts(cut: Sublayer, hint: int | None) -> list[int]:
    """Those that the shapes in the products allow."""
    if node := _packed(cut):
        return [node.kwargs["num_heads"]]
    width, products = cut.last.x.shape[-1], list(filter(is_product, cut.core))
    sizes = [size for node in products[-1:] + products[:1] for size in reversed(node.value.shape) if size > 1]
    sizes += [size for node in products[:1] for parent in node.parents for size in reversed(parent.value.shape)]
    counts = [width // size for size in sizes if size > 1 and width % size == 0]
    return list(dict.fromkeys([hint, *counts] if hint else counts))[:3] or [1]


def readings(cuts: Cuts, cut: Sublayer, hint: int | None) -> list[tuple[Heads, Attention]]:
    """Every packing and head count, those first that the order of operands suggests."""
    products = list(filter(is_product, cut.core)) or cut.core
    operands = [cuts.firsts(parent) for parent in products[0].parents if cuts.firsts(parent)]

    def unlikely(packing: Packing) -> tuple[bool, int]:
        pairs = zip(packing.sources(cut), operands, strict=False)
        return not packing.usual, sum(source not in operand for source, operand in pairs)

    zero_key = bool((node := _packed(cut)) and node.kwargs["add_zero_attn"])
    return [
        (Heads.of(cut, packing), Attention("self", heads, zero_key=zero_key))
        for heads in head_counts(cut, hint)
        for packing in sorted(packings(cut, heads), key=unlikely)
    ]


def scales(base: Attention, heads: Heads, model_width: int) -> list[Deviation]:
    head, length = heads.q.shape[-1] // base.heads, heads.k.shape[1]
    named = [
        (1.0, "not scaled"),
        (model_width**-0.5, f"divided by sqrt({model_width}), the model width, not by sqrt({head})"),
        (
            heads.q.shape[-1] ** -0.5,
            f"divided by sqrt({heads.q.shape[-1]}), the width of all heads, not by sqrt({head})",
        ),
        (1 / head, f"divided by {head}, not by sqrt({head}): the root is missing, or the scale is applied twice"),
        (base.heads**-0.5, f"divided by sqrt({base.heads}), the number of heads, not by sqrt({head})"),
        (head**0.5, f"multiplied by sqrt({head})"),
        (1 / model_width, f"divided by {model_width}, the model width, not by sqrt({head})"),
        (length**-0.5, f"divided by the root of the number of keys, not by sqrt({head})"),
        (heads.q.shape[1] ** -0.5, f"divided by the root of the number of queries, not by sqrt({head})"),
        (-(head**-0.5), "negated"),
    ]
    distinct = {scale: detail for scale, detail in reversed(named) if scale != head**-0.5}
    late = Deviation(scores.SCALE_LATE, "", {"scale": 1.0, "gain": head**-0.5})
    return [*(Deviation(scores.SCALE, detail, {"scale": scale}) for scale, detail in reversed(distinct.items())), late]


def weak_fills(base: Attention, error: Error) -> Iterator[Deviation]:
    """What a mask that does not block may do to the scores instead, with the constant solved for."""
    for wording, hide in scores.FILLS.items():
        fill, _ = solve(lambda fill: error(replace(base, hide=hide, fill=fill)), ANY_FILL, 0.05)  # noqa: B023
        if abs(fill) > 1e-3 or hide is scores.FILLS["are set to {}"]:  # adding next to nothing is no mask at all
            yield Deviation(scores.WEAK_FILL, wording.format(f"{fill:g}"), {"hide": hide, "fill": fill})


def _constants(base: Attention, heads: Heads, bias: Tensor) -> Iterator[Deviation]:
    scale, _ = solve(lambda scale: heads.error(replace(base, scale=scale), bias), ANY_SCALE)
    head = heads.q.shape[-1] // base.heads
    yield Deviation(scores.SCALE, f"divided by {1 / scale:.4g}, not by sqrt({head})", {"scale": scale})
    if (expected := heads.by(base, bias)) is not None:
        gain = float(heads.merged.norm() / expected.norm())
        yield Deviation(scores.GAIN, f"{gain:.4g}", {"gain": gain})
    if base.built_in:
        yield from weak_fills(base, lambda form: heads.error(form, bias))


class AttentionSearch:
    def __init__(self, cuts: Cuts, cut: Sublayer, hint: int | None) -> None:
        self.cut, self.readings = cut, readings(cuts, cut, hint)

    def explain(self, earlier: Sequence[Fit[Attention]], depths: range) -> tuple[Heads, Fit[Attention]] | None:
        """With as few deviations as possible. A formula that explained an earlier attention is tried at depth 0."""
        for depth in depths:
            for heads, base in self._worth_trying(depth):
                if fit := best(self._fits(heads, base, depth, earlier), 1e-7):
                    return heads, fit
        return None

    def _worth_trying(self, depth: int) -> list[tuple[Heads, Attention]]:
        usual = [(heads, base) for heads, base in self.readings if heads.packing.usual]
        if depth < 2:
            return usual[:24] if depth else self.readings
        return usual[:1] + usual[6:7] * (len(self.cut.firsts) == 1)  # in blocks, and fused per head

    def _fits(
        self, heads: Heads, base: Attention, depth: int, earlier: Sequence[Fit[Attention]]
    ) -> Iterator[Fit[Attention]]:
        bias = no_mask(self.cut, heads.packing)

        def fit(base: Attention, deviations: tuple[Deviation, ...]) -> Fit[Attention]:
            return Fit(base, deviations, heads.error(changed(base, deviations), bias))

        masks = [None, causal] + [causal_from_the_end] * (bias.shape[2] != bias.shape[3])
        for masked in (replace(base, built_in=mask) for mask in masks):
            if depth == 0:
                yield fit(masked, ())
                yield from (fit(masked, each.deviations) for each in earlier if each.deviations)
                continue
            listed = scales(base, heads, self.cut.firsts[0].x.shape[-1]) + ways(*scores.ARITHMETIC)
            listed += ways(scores.MASK_LATE) if masked.built_in else ways(scores.CAUSAL_SHAPE, INVERTED)
            yield from (fit(masked, chosen) for chosen in together(listed, depth))
            if depth == 1:
                yield from (fit(masked, (each,)) for each in _constants(masked, heads, bias))


def other_design(cuts: Cuts, cut: Sublayer) -> str | None:
    """Positive evidence of a design that the formula does not cover."""
    products = list(filter(is_product, cut.core))
    before = [node for node in cut.core if products and node.index < products[0].index]

    def varied(node: Node, op: str) -> bool:
        constants = [parent.value for parent in node.parents if not parent.streams and parent.value.numel() > 1]
        return node.op == op and any(c.is_complex() or len(c[c.double().abs() < 1e3].unique()) > 2 for c in constants)

    if any(node.op in STATISTICS | WHOLE_NORMS for node in before):
        return "normalised queries or keys"
    if any(varied(node, "mul") or varied(node, "matmul") or varied(node, "einsum") for node in before):
        return "rotary positions"
    if any(varied(node, op) for node in cut.core for op in ("add", "sub", "baddbmm", *WEIGHS)):
        return "a relative position bias"
    if any(node in cuts.strays for node in cut.core):
        return "further parameters inside attention"
    if any(node.op in ("tanh", "topk", "elu", "cumsum") for node in cut.core):
        return "capped, sparse or linearised scores"
    widths, width = [first.width for first in cut.firsts], cut.last.x.shape[-1]
    if width < sum(widths) < 3 * width and set(widths) != {width}:
        return "grouped keys"
    return None


def overflows(cut: Sublayer, replayed: Callable[[dict[Node, Tensor]], Tensor]) -> bool:
    """Whether a written-out softmax fails on scores that torch's takes in its stride."""
    if not any(node.op == "exp" for node in cut.core):
        return False
    return not bool(torch.isfinite(replayed({first.node: first.node.value * 100 for first in cut.firsts})).all())


def shallow_fill(cut: Sublayer) -> Deviation | None:
    """A fill that is too low to show in a fit, yet within reach of a trained model's scores."""
    fills = (node.argument(2, "value") for node in cut.core if node.op == "masked_fill")
    fill = next((fill for fill in fills if isinstance(fill, int | float) and -1e4 < fill < -20), None)
    return None if fill is None else Deviation(scores.WEAK_FILL, f"are set to {fill:g}", {})

"""The ways in which attention's arithmetic goes wrong: heads, scale, softmax and built-in masks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.case import additive, future
from ..core.causes import Cause
from ..core.formula import causal, merge_heads, softmax, split_heads, unchanged

FORMULA = "It should be softmax(Q K^T / sqrt(head width) + mask) V in each head."
Split = Callable[[Tensor, int], Tensor]


def _for_any_input(split: Split) -> list[dict[str, Any]]:
    return [{f"split_{role}": split for role in roles} for roles in ("qkv", "q", "k", "v", "qk", "kv")]


def _bare(x: Tensor, heads: int) -> Tensor:
    return x.reshape(len(x), heads, x.shape[1], -1)


def _bare_from_sequence_first(x: Tensor, heads: int) -> Tensor:
    return _bare(x.transpose(0, 1).reshape(x.shape), heads)


def _bare_transposed(x: Tensor, heads: int) -> Tensor:
    return split_heads(x, heads).reshape(len(x), heads, -1, x.shape[1]).mT


def _interleaved(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, heads)).permute(0, 3, 1, 2)


def _unsplit(x: Tensor) -> Tensor:
    return x.reshape(len(x), x.shape[2], -1)


def _sequence_first(x: Tensor) -> Tensor:
    return x.reshape(x.shape[2], len(x), -1).transpose(0, 1)


def _along(split: Split, merge: Callable[[Tensor], Tensor]) -> list[dict[str, Any]]:
    """Attention along another axis than the positions, where a mask on positions has no place."""
    common = _for_any_input(split)[0] | {"merge": merge, "place": lambda mask, heads: mask.new_zeros(())}
    hide = {"hide": lambda scores, mask, fill: scores + additive(future(*scores.shape[-2:]))}
    return [common, common | hide]


def _filled(scores: Tensor, mask: Tensor, fill: float) -> Tensor:
    return scores.masked_fill(mask.isneginf(), fill)


def built_in(mask: Callable[[int, int], Tensor]) -> list[dict[str, Any]]:
    """A query with no key left gets nothing under -inf, and the mean of the values under a finite fill."""
    return [{"built_in": mask}, {"built_in": mask, "hide": _filled, "fill": -1e30}]


def _finite(scores: Tensor) -> Tensor:
    return scores.masked_fill(scores.isneginf(), 0)


SCALE = Cause(
    "attention.scale",
    "Scores are {}.",
    "They should be divided by the root of the head width.",
    "Divide Q K^T by sqrt(width // heads), once.",
    at=("div", "mul", "scaled_dot_product_attention"),
)
SCALE_LATE = Cause(
    "attention.scale-after-softmax",
    "The scale 1 / sqrt(head width) falls after the softmax, so the scores are unscaled and the weights too small.",
    FORMULA,
    "Divide the scores before the softmax.",
    at=("div", "mul"),
)
GAIN = Cause(
    "attention.gain",
    "The weighted values are multiplied by {}, so the weights do not sum to 1.",
    FORMULA,
    "Remove the factor.",
    at=("div", "mul", "last"),
)
SPLIT = Cause(
    "attention.head-split",
    "Heads are split {}.",
    "Each head should get one slice of the features of every position.",
    "Reshape to [batch, length, heads, head width], then transpose; undo both in reverse to merge.",
    ways={
        "by a reshape with no transpose, which mixes positions with features": [
            *_for_any_input(_bare),
            _for_any_input(_bare_from_sequence_first)[0],
            {"split_k": lambda x, heads: x.reshape(len(x), heads, -1, x.shape[1]).mT},
        ],
        "and merged by reshapes with no transpose, which mix positions with features": [
            _for_any_input(_bare)[0] | {"merge": _unsplit},
            _for_any_input(_bare_from_sequence_first)[0] | {"merge": _sequence_first},
        ],
        "into slices that overlap": [
            _for_any_input(lambda x, heads: x.unfold(2, x.shape[2] // heads, 1)[:, :, :heads].transpose(1, 2))[0],
            _for_any_input(lambda x, heads: split_heads(x, heads)[:, :1].expand(-1, heads, -1, -1))[0],
        ],
        "rightly, but the keys are then reshaped instead of transposed": [{"split_k": _bare_transposed}],
        "by interleaving features, which the merge does not undo": _for_any_input(_interleaved),
        "as if the data were sequence first, which mixes rows of the batch": [
            _for_any_input(lambda x, heads: split_heads(_sequence_first(x[:, None]), heads))[0]
            | {"merge": lambda x: merge_heads(x).transpose(0, 1).reshape(len(x), x.shape[2], -1)}
        ],
    },
    at=("view", "reshape"),
)
MERGE = Cause(
    "attention.head-merge",
    "Heads are merged {}.",
    "Each position should get its own heads' results side by side.",
    "Transpose back to [batch, length, heads, head width] before the reshape.",
    ways={
        "by a reshape with no transpose, which mixes positions with heads": [
            {"merge": _unsplit},
            {"merge": _sequence_first},
            {"merge": lambda x: x.mT.reshape(len(x), x.shape[2], -1)},
            {"merge": lambda x: x.permute(0, 3, 2, 1).reshape(len(x), x.shape[2], -1)},
        ],
        "in another order of batch and heads than they were stacked in, which mixes rows of the batch": [
            {"merge": lambda x: merge_heads(x.transpose(0, 1).reshape(x.shape))},
            {"merge": lambda x: merge_heads(x.reshape(-1, len(x), *x.shape[2:]).transpose(0, 1))},
            {"merge": lambda x: x.transpose(0, 1).reshape(len(x), x.shape[2], -1)},
            {"merge": lambda x: _sequence_first(merge_heads(x)[:, None])},
            {"merge": lambda x: x.permute(2, 0, 1, 3).reshape(len(x), x.shape[2], -1)},
        ],
        "by interleaving features, though they were split as slices": [
            {"merge": lambda x: x.permute(0, 2, 3, 1).flatten(2)}
        ],
        "by copying the first head to all": [{"merge": lambda x: merge_heads(x[:, :1].expand_as(x))}],
        "by copying the last head to all": [{"merge": lambda x: merge_heads(x[:, -1:].expand_as(x))}],
        "by averaging them": [{"merge": lambda x: merge_heads(x.mean(1, keepdim=True).expand_as(x))}],
    },
    at=("view", "reshape", "flatten", "cat", "last"),
)
AXIS = Cause(
    "attention.axis",
    "Attention runs across {}, not along the sentence.",
    "Each position should attend to the positions of its own row.",
    "Bring the positions to the axis that the product expects; torch.nn's modules need `batch_first=True`.",
    ways={
        "the rows of the batch": _along(
            lambda x, heads: split_heads(x.transpose(0, 1), heads), lambda x: merge_heads(x).transpose(0, 1)
        ),
        "the heads of one position": [
            *_along(lambda x, heads: x.unflatten(-1, (heads, -1)), lambda x: x.flatten(2)),
            *_along(lambda x, heads: x.unflatten(-1, (heads, -1)), lambda x: _unsplit(x.transpose(1, 2))),
        ],
    },
    at=("matmul", "einsum", "multi_head_attention_forward", "scaled_dot_product_attention"),
    explains=("mask.ignored", "mask.padding-unmasked", "unchecked.mask", "attention.equal-lengths"),
)
POOLED = Cause(
    "attention.heads-share-scores",
    "The scores of all heads are {}, so every head attends alike.",
    "Each head should score the keys on its own slice.",
    "Split Q and K into heads before their product, and keep the head axis through the softmax.",
    ways={
        "summed": [{"score": lambda q, k: (q @ k.mT).sum(1, keepdim=True)}],
        "averaged": [{"score": lambda q, k: (q @ k.mT).mean(1, keepdim=True)}],
    },
    at=("sum", "mean", "matmul", "einsum"),
)
SOFTMAX_AXIS = Cause(
    "softmax.axis",
    "The softmax runs over {}.",
    "It should run over the keys, so that each query's weights sum to 1.",
    "Take the softmax over the key axis, usually `dim=-1`.",
    ways={
        "the queries": [{"normalise": partial(softmax, axis=2)}],
        "the heads": [{"normalise": partial(softmax, axis=1)}],
        "the batch": [{"normalise": partial(softmax, axis=0)}],
        "batch and heads": [{"normalise": lambda s: softmax(s.flatten(0, 1), 0).view(s.shape)}],
        "queries and keys together": [{"normalise": lambda s: softmax(s.flatten(2)).view(s.shape)}],
    },
    at=("softmax", "sum"),
)
SOFTMAX_MISSING = Cause(
    "softmax.missing",
    "There is no softmax: the values are weighed by {}.",
    FORMULA,
    "Take the softmax of the scores, and use its result.",
    ways={
        "the scores themselves": [{"normalise": _finite}],
        "exp(scores), never divided by their sum": [
            {"normalise": torch.exp},
            {"normalise": lambda s: (s - s.amax(-1, keepdim=True)).exp()},
        ],
        "scores divided by their sum": [{"normalise": lambda s: _finite(s) / _finite(s).sum(-1, keepdim=True)}],
        "the log of the softmax": [{"normalise": lambda s: s.log_softmax(-1)}],
        "the sigmoid of the scores": [{"normalise": torch.sigmoid}],
    },
    at=("matmul", "einsum", "last"),
)
SOFTMAX_TWICE = Cause(
    "softmax.repeated",
    "The softmax is taken twice, which flattens the weights.",
    FORMULA,
    "Take it once.",
    ways={
        "": [
            {"normalise": lambda s: softmax(softmax(s))},
            {"normalise": lambda s: softmax(softmax(s).masked_fill(s.isneginf(), -torch.inf))},
            {"hide": lambda scores, mask, fill: softmax(scores) + mask},
        ]
    },
    at=("softmax", "last"),
)
SOFTMAX_LATE = Cause(
    "softmax.after-values",
    "The softmax falls on the weighted values instead of the scores.",
    FORMULA,
    "Take the softmax of the scores, then multiply by V.",
    ways={"": [{"normalise": _finite, "gather": lambda weights, v: softmax(weights @ v)}]},
    at=("softmax",),
)
GATHER = Cause(
    "attention.weighted-sum",
    "The values {}.",
    "Each query should get the sum of the values, weighed by its own row of the weights.",
    "Compute weights @ V, summing over the key axis.",
    ways={
        "are weighed by the transposed weights": [{"gather": lambda weights, v: weights.mT @ v}],
        "are weighed twice": [{"gather": lambda weights, v: weights @ weights @ v}],
        "are summed with no regard to the weights, as when an einsum gives keys and values different letters": [
            {"gather": lambda weights, v: weights.sum(-1, keepdim=True) * v.sum(2, keepdim=True)}
        ],
        "pass through unmixed": [{"gather": lambda weights, v: weights.sum(-1, keepdim=True) * v}],
        "are scaled by each position's weight on itself": [
            {"gather": lambda weights, v: weights.diagonal(0, 2, 3)[..., None] * v}
        ],
    },
    at=("matmul", "einsum", "last"),
)
CAUSAL_SHAPE = Cause(
    "mask.causal-shape",
    "The built-in causal mask {}.",
    "Each position should see itself and the earlier ones, and no others.",
    "Block `torch.ones(n, n).triu(1)`, or keep `torch.ones(n, n).tril()`.",
    ways={
        "is shifted by one, so each word sees the next": built_in(partial(future, offset=2))[:1],
        "is shifted by one, so no word sees itself": built_in(partial(future, offset=0)),
        "is inverted, so each word sees only the later ones": built_in(lambda q, k: ~causal(q, k)),
        "is transposed, so it hides the past and shows the future": built_in(lambda q, k: causal(k, q).T)[:1],
    },
    at=("masked_fill", "where", "add"),
    explains=("mask.causal-missing",),
)
WEAK_FILL = Cause(
    "mask.weak-fill",
    "Blocked scores {}, so blocked keys keep a weight.",
    "They should be -inf, or so low that the softmax gives them nothing.",
    "Fill blocked scores with `-inf` or `torch.finfo(dtype).min`. A boolean mask cannot be added or multiplied.",
    at=("masked_fill", "where", "add", "mul"),
)
FILLS = {"are set to {}": _filled, "get {} added": lambda scores, mask, fill: scores + mask.isneginf() * fill}
MASK_LATE = Cause(
    "mask.after-softmax",
    "The mask falls after the softmax, so blocked keys still take their share and the weights do not sum to 1.",
    "It should fall on the scores.",
    "Mask the scores, then take the softmax.",
    ways={"": [{"hide": unchanged, "after": _filled, "fill": fill} for fill in (0.0, -1e4, -1e9)]},
    at=("masked_fill", "mul", "last"),
)
ARITHMETIC = SOFTMAX_AXIS, SPLIT, MERGE, AXIS, POOLED, SOFTMAX_MISSING, SOFTMAX_TWICE, SOFTMAX_LATE, GATHER

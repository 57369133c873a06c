"""torch's fused operations, spelt out in plain ones, so that a trace holds one form of attention only."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.case import additive, future

PACKED_ATTENTION = inspect.signature(F.multi_head_attention_forward)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, *args: Any, **kwargs: Any
) -> Tensor:
    *_, value, weights = weighed(query, key, value, attn_mask, dropout_p, *args, **kwargs)
    return F.dropout(weights, dropout_p) @ value


def weighed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Of a call of `scaled_dot_product_attention`: each query head's queries, keys, values and weights."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    queries, keys = scores.shape[-2:]
    if variant := getattr(attn_mask, "variant", None):  # torch's CausalBias, which holds no values
        attn_mask = ~future(queries, keys, 1 + (keys - queries) * (variant.name == "LOWER_RIGHT"))
    if is_causal:
        scores = scores.masked_fill(future(queries, keys), -torch.inf)
    if attn_mask is not None:
        scores = scores + (attn_mask if attn_mask.is_floating_point() else additive(~attn_mask))
    return query, key, value, scores.softmax(-1)


def multi_head_attention_forward(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    bound = PACKED_ATTENTION.bind(*args, **kwargs)
    bound.apply_defaults()
    given = SimpleNamespace(**bound.arguments)
    q, k, v = (_heads(given, block, name) for block, name in enumerate(("query", "key", "value")))
    scores = q @ k.mT * q.shape[-1] ** -0.5  # [batch, head, query, key]
    pairs, padding = given.attn_mask, given.key_padding_mask
    if given.is_causal and padding is None and not given.need_weights:  # torch then trusts the hint, not the mask
        pairs = future(*scores.shape[2:])
    if pairs is not None:
        pairs = pairs if pairs.ndim == 2 else pairs.view(*scores.shape[:3], -1)
    for mask in pairs, None if padding is None else padding.view(len(scores), 1, 1, -1):
        if mask is not None:
            scores = scores + F.pad(additive(mask), (0, scores.shape[-1] - mask.shape[-1]))
    weights = F.dropout(scores.softmax(-1), given.dropout_p, given.training)
    merged = (weights @ v).permute(2, 0, 1, 3).flatten(2)
    output = F.linear(merged, given.out_proj_weight, given.out_proj_bias)
    weights = weights.mean(1) if given.average_attn_weights else weights
    if given.query.ndim == 2:
        output, weights = output[:, 0], weights[0]
    return output, weights if given.need_weights else None


def _heads(given: SimpleNamespace, block: int, name: str) -> Tensor:
    rows = slice(block * given.embed_dim_to_check, (block + 1) * given.embed_dim_to_check)
    weight = getattr(given, f"{name[0]}_proj_weight") if given.use_separate_proj_weight else given.in_proj_weight[rows]
    x = F.linear(getattr(given, name), weight, None if given.in_proj_bias is None else given.in_proj_bias[rows])
    x = x[:, None] if x.ndim == 2 else x
    if (extra := getattr(given, f"bias_{name[0]}", None)) is not None:
        x = torch.cat([x, extra.expand(-1, x.shape[1], -1)])
    if given.add_zero_attn and name != "query":
        x = F.pad(x, (0, 0, 0, 0, 0, 1))
    return torch.unflatten(x, -1, (given.num_heads, -1)).permute(1, 2, 0, 3)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, **_: Any) -> Tensor:
    product = batch1 @ batch2 * alpha
    return product + input * beta if beta else product


def glu(input: Tensor, dim: int = -1) -> Tensor:
    up, gate = input.chunk(2, dim)
    return up * gate.sigmoid()


def einsum(equation: str, *operands: Tensor) -> Tensor:
    """Of three or more, two at a time."""
    terms, _, result = equation.replace(" ", "").partition("->")
    first, second, *rest = terms.split(",")
    kept = "".join(label for label in dict.fromkeys(first + second) if label in "".join(rest) + result)
    kept = kept.replace(".", "...")
    joined = torch.einsum(f"{first},{second}->{kept}", *operands[:2])
    return torch.einsum(f"{','.join([kept, *rest])}->{result}", joined, *operands[2:])


def is_fused(op: str, args: tuple[Any, ...]) -> bool:
    return op in SPELT_OUT and (op != "einsum" or (len(args) > 3 and "->" in str(args[0])))


SPELT_OUT: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (scaled_dot_product_attention, multi_head_attention_forward, baddbmm, glu, einsum)
}

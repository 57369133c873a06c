"""Attention that never holds all its scores. It takes the keys a tile at a time, and keeps for each query:

top    the largest score so far
total  the sum of exp(score - top)
mixed  the sum of exp(score - top) * value

A tile that raises `top` by d makes both sums so far too large by exp(d), so they are scaled down. At the end,
mixed / total is softmax(scores) V.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor


def tiled_attention(
    q: Float[Tensor, "batch heads query width"],
    k: Float[Tensor, "batch key_heads key width"],
    v: Float[Tensor, "batch key_heads key width"],
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    key_padding_mask: Bool[Tensor, "batch key"] | None = None,
    cu_seqlens: Int[Tensor, " starts"] | None = None,
    tile: int = 32,
) -> tuple[Float[Tensor, "batch heads query width"], Float[Tensor, "batch heads query"]]:
    """The last query stands at the last key. The mask is True for padding, and `cu_seqlens` are where documents start.

    Each query must see some key. The second result is the log of its sum, by which results on other keys can be merged.
    """
    dtype, precise = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1).to(precise) for x in (k, v))
    q = q.to(precise) * (q.size(-1) ** -0.5 if scale is None else scale)
    keys = torch.arange(k.size(2), device=q.device)
    queries = torch.arange(k.size(2) - q.size(2), k.size(2), device=q.device)[:, None]

    top = q.new_full((*q.shape[:3], 1), torch.finfo(precise).min)  # not -inf, or a hidden tile would give inf - inf
    total, mixed = torch.zeros_like(top), torch.zeros_like(q)
    for here in keys.split(tile):
        hidden = blocked_pairs(queries, here, causal, window, cu_seqlens)
        if key_padding_mask is not None:
            hidden = hidden | key_padding_mask[:, here][:, None, None]
        scores = (q @ k[:, :, here].mT).masked_fill(hidden, -torch.inf)
        new_top = torch.maximum(top, scores.amax(dim=-1, keepdim=True)).detach()  # it cancels in the end
        weights, shrink = (scores - new_top).exp(), (top - new_top).exp()
        total = total * shrink + weights.sum(dim=-1, keepdim=True)
        mixed = mixed * shrink + weights @ v[:, :, here]
        top = new_top
    return (mixed / total).to(dtype), (top + total.log()).squeeze(-1)


def blocked_pairs(queries: Tensor, keys: Tensor, causal: bool, window: int | None, starts: Tensor | None) -> Tensor:
    """[query, key], from their positions in the whole input."""
    hidden = (keys > queries) & causal
    if window:
        hidden |= (queries - keys).abs() >= window
    if starts is not None:
        hidden |= torch.bucketize(queries, starts, right=True) != torch.bucketize(keys, starts, right=True)
    return hidden

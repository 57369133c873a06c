"""Multi-head attention (tutorial §1.1):

head_i = softmax(Q_i K_i^T / sqrt(head_dim) + mask) V_i
output = concat(head_1, ..., head_n) W_out
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from .cache import Cache
from .checks import check_positive, check_shape
from .fused import fused_attend
from .masks import merge_masks


def attend(
    q: Float[Tensor, "batch heads query head_dim"],
    k: Float[Tensor, "batch heads key head_dim"],
    v: Float[Tensor, "batch heads key head_dim"],
    mask: Float[Tensor, "#batch 1 #query key"] | None,
    dropout_prob: float,
) -> tuple[Float[Tensor, "batch heads query head_dim"], Float[Tensor, "batch heads query key"]]:
    """Each query takes a weighted mean of the values, weighted by how well it matches their keys."""
    scale = q.size(-1) ** -0.5  # or the scores grow with the head, and the softmax saturates
    scores = (q * scale) @ k.transpose(-2, -1)  # [batch, heads, query, key]
    weights = F.dropout(masked_softmax(scores, mask), dropout_prob)
    return weights @ v, weights


class MultiheadAttention(nn.Module):
    """Project, cut into heads, `attend`, and join. `fused` and `cache` only save time: see fused.py and cache.py."""

    def __init__(self, word_emb_dim: int, nheads: int, dropout_prob: float = 0.0, *, fused: bool = False) -> None:
        super().__init__()
        check_positive(word_emb_dim=word_emb_dim, nheads=nheads)
        if word_emb_dim % nheads:
            raise ValueError(f"nheads is {nheads}, expected a divisor of word_emb_dim={word_emb_dim}")
        self.word_emb_dim = word_emb_dim
        self.num_heads = nheads
        self.head_dim = word_emb_dim // nheads
        self.dropout_prob = dropout_prob
        self.fused = fused
        self.q_in_proj = nn.Linear(word_emb_dim, word_emb_dim)
        self.k_in_proj = nn.Linear(word_emb_dim, word_emb_dim)
        self.v_in_proj = nn.Linear(word_emb_dim, word_emb_dim)
        self.out_proj = nn.Linear(word_emb_dim, word_emb_dim)

    def forward(
        self,
        query: Float[Tensor, "query batch width"],
        key: Float[Tensor, "new batch width"],
        value: Float[Tensor, "new batch width"],
        key_padding_mask: Shaped[Tensor, "batch key"] | None = None,
        attn_mask: Shaped[Tensor, "query key"] | None = None,
        *,
        need_weights: bool = False,
        cache: Cache | None = None,
    ) -> (
        Float[Tensor, "query batch width"]
        | tuple[Float[Tensor, "query batch width"], Float[Tensor, "batch heads query key"]]
    ):
        """Without a `cache` every key is new. With one, the masks also cover the keys that it already holds."""
        check_shape("query", query, query=None, batch=None, width=self.word_emb_dim)
        check_shape("key", key, key=None, batch=query.size(1), width=self.word_emb_dim)
        check_shape("value", value, key=key.size(0), batch=query.size(1), width=self.word_emb_dim)

        q = self.split_heads(self.q_in_proj(query))  # [batch, heads, query, head_dim]
        k, v = self.keys_and_values(key, value, cache)  # each [batch, heads, key, head_dim]
        mask = merge_masks(key_padding_mask, attn_mask, q, k)
        dropout_prob = self.dropout_prob if self.training else 0.0

        if self.fused and not need_weights:
            heads = fused_attend(q, k, v, mask, dropout_prob)
        else:
            heads, weights = attend(q, k, v, mask, dropout_prob)
        output: Tensor = self.out_proj(self.merge_heads(heads))
        return (output, weights) if need_weights else output

    def split_heads(self, x: Float[Tensor, "length batch width"]) -> Float[Tensor, "batch heads length head_dim"]:
        """Head i takes the i-th slice of every word's vector."""
        return torch.unflatten(x, -1, (self.num_heads, self.head_dim)).permute(1, 2, 0, 3)

    def merge_heads(self, x: Float[Tensor, "batch heads length head_dim"]) -> Float[Tensor, "length batch width"]:
        """Put the slices side by side again."""
        return x.permute(2, 0, 1, 3).flatten(start_dim=2)

    def keys_and_values(self, key: Tensor, value: Tensor, cache: Cache | None) -> tuple[Tensor, Tensor]:
        """Those of the new positions, after any that `cache` holds."""
        if cache is not None and self in cache.seen and key.size(0) == 0:
            return cache.seen[self]
        k, v = self.split_heads(self.k_in_proj(key)), self.split_heads(self.v_in_proj(value))
        return (k, v) if cache is None else cache.extend(self, k, v)


def masked_softmax(
    scores: Float[Tensor, "batch heads query key"], mask: Float[Tensor, "#batch 1 #query key"] | None
) -> Float[Tensor, "batch heads query key"]:
    """Each query's weights sum to 1 over the keys that it may see, and are all 0 if it may see none."""
    if mask is None:
        return scores.softmax(dim=-1)
    scores = scores + mask
    # A row of -inf would give 0/0, and that NaN would reach every gradient.
    blind = scores.isneginf().all(dim=-1, keepdim=True)
    return scores.masked_fill(blind, 0.0).softmax(dim=-1).masked_fill(blind, 0.0)

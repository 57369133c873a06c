"""Masks say which keys a query may not see: True blocks a key, and a float is added to its score."""

from typing import Literal

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from .checks import check_mask
from .dictionary import PAD

Masking = Literal["none", "padding", "triangular"]
MASKINGS: tuple[Masking, ...] = ("none", "padding", "triangular")


def get_padding_mask(ids: Int[Tensor, "batch length"], padding_id: int = PAD) -> Bool[Tensor, "batch length"]:
    """Block every <pad>."""
    return ids == padding_id


def get_upper_triangular(size: int, *, device: torch.device | None = None) -> Bool[Tensor, "{size} {size}"]:
    """Block every key that comes after its query."""
    return torch.ones(size, size, dtype=torch.bool, device=device).triu(diagonal=1)


def masks_for(masking: Masking, src: Int[Tensor, "batch src"], tgt: Int[Tensor, "batch tgt"]) -> dict[str, Tensor]:
    """The mask arguments of `Transformer.forward` in one of the tutorial's three settings."""
    if masking == "none":
        return {}
    if masking == "padding":
        return {"src_key_padding_mask": get_padding_mask(src), "tgt_key_padding_mask": get_padding_mask(tgt)}
    if masking == "triangular":
        return {"tgt_mask": get_upper_triangular(tgt.size(1), device=tgt.device)}
    raise ValueError(f"masking is {masking!r}, expected one of {MASKINGS}")


def merge_masks(
    key_padding_mask: Shaped[Tensor, "batch key"] | None,
    attn_mask: Shaped[Tensor, "query key"] | None,
    q: Float[Tensor, "batch heads query head_dim"],
    k: Float[Tensor, "batch heads key head_dim"],
) -> Float[Tensor, "#batch 1 #query key"] | None:
    """Both masks as one term to add to the scores of `q` against `k`, the same for every head."""
    check_mask("key_padding_mask", key_padding_mask, batch=k.size(0), key=k.size(2))
    check_mask("attn_mask", attn_mask, query=q.size(2), key=k.size(2))
    mask = None
    if key_padding_mask is not None:
        mask = additive(key_padding_mask, q.dtype)[:, None, None, :]
    if attn_mask is not None:
        pairs = additive(attn_mask, q.dtype)[None, None, :, :]
        mask = pairs if mask is None else mask + pairs
    return mask


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask as the numbers to add to the scores."""
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)  # exp(-inf) = 0 after the softmax

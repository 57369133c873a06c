"""The decoder (tutorial §1.3). Each layer lets the target words look at each other, then at the encoded source:

x = LayerNorm(x + SelfAttention(x))
x = LayerNorm(x + Attention(query=x, key=memory, value=memory))
x = LayerNorm(x + Linear(ReLU(Linear(x))))
"""

from copy import deepcopy

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from .attention import MultiheadAttention
from .cache import Cache
from .checks import check_mask, check_positive, check_shape
from .fused import lean_relu


class TransformerDecoderLayer(nn.Module):
    def __init__(
        self,
        word_emb_dim: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout_prob: float = 0.1,
        *,
        fused: bool = False,
    ) -> None:
        super().__init__()
        self.self_attn = MultiheadAttention(word_emb_dim, nhead, dropout_prob, fused=fused)
        self.dropout1 = nn.Dropout(dropout_prob)
        self.norm1 = nn.LayerNorm(word_emb_dim)

        self.multihead_attn = MultiheadAttention(word_emb_dim, nhead, dropout_prob, fused=fused)
        self.dropout2 = nn.Dropout(dropout_prob)
        self.norm2 = nn.LayerNorm(word_emb_dim)

        self.linear1 = nn.Linear(word_emb_dim, dim_feedforward)
        self.activation = lean_relu if fused else torch.relu
        self.dropout = nn.Dropout(dropout_prob)
        self.linear2 = nn.Linear(dim_feedforward, word_emb_dim)
        self.dropout3 = nn.Dropout(dropout_prob)
        self.norm3 = nn.LayerNorm(word_emb_dim)

    def forward(
        self,
        tgt: Float[Tensor, "tgt batch width"],
        memory: Float[Tensor, "src batch width"],
        tgt_mask: Shaped[Tensor, "tgt all_tgt"] | None = None,
        memory_mask: Shaped[Tensor, "tgt all_src"] | None = None,
        tgt_key_padding_mask: Shaped[Tensor, "batch all_tgt"] | None = None,
        memory_key_padding_mask: Shaped[Tensor, "batch all_src"] | None = None,
        *,
        cache: Cache | None = None,
    ) -> Float[Tensor, "tgt batch width"]:
        """`all_tgt` and `all_src` are `tgt` and `src`, plus whatever positions a `cache` already holds."""
        check_shape("tgt", tgt, tgt=None, batch=None, width=self.self_attn.word_emb_dim)
        check_shape("memory", memory, src=None, batch=tgt.size(1), width=tgt.size(2))
        all_tgt, all_src = (tgt.size(0), memory.size(0)) if cache is None else (None, None)
        check_mask("tgt_mask", tgt_mask, query=tgt.size(0), key=all_tgt)
        check_mask("memory_mask", memory_mask, query=tgt.size(0), key=all_src)
        check_mask("tgt_key_padding_mask", tgt_key_padding_mask, batch=tgt.size(1), key=all_tgt)
        check_mask("memory_key_padding_mask", memory_key_padding_mask, batch=tgt.size(1), key=all_src)

        x = tgt
        attended = self.self_attn(x, x, x, tgt_key_padding_mask, tgt_mask, cache=cache)
        x = self.norm1(x + self.dropout1(attended))
        attended = self.multihead_attn(x, memory, memory, memory_key_padding_mask, memory_mask, cache=cache)
        x = self.norm2(x + self.dropout2(attended))
        fed_forward = self.linear2(self.dropout(self.activation(self.linear1(x))))  # wide in the middle
        output: Tensor = self.norm3(x + self.dropout3(fed_forward))
        return output


class TransformerDecoder(nn.Module):
    """`num_layers` independent copies of one layer in series, all reading the same memory, then `norm`."""

    __constants__ = ["norm"]

    def __init__(self, decoder_layer: nn.Module, num_layers: int, norm: nn.Module | None) -> None:
        super().__init__()
        check_positive(num_layers=num_layers)
        self.layers = nn.ModuleList(deepcopy(decoder_layer) for _ in range(num_layers))
        self.num_layers = num_layers
        self.norm = norm

    def forward(
        self,
        tgt: Float[Tensor, "tgt batch width"],
        memory: Float[Tensor, "src batch width"],
        tgt_mask: Shaped[Tensor, "tgt all_tgt"] | None = None,
        memory_mask: Shaped[Tensor, "tgt all_src"] | None = None,
        tgt_key_padding_mask: Shaped[Tensor, "batch all_tgt"] | None = None,
        memory_key_padding_mask: Shaped[Tensor, "batch all_src"] | None = None,
        *,
        cache: Cache | None = None,
    ) -> Float[Tensor, "tgt batch width"]:
        x = tgt
        for layer in self.layers:
            x = layer(x, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask, cache=cache)
        return x if self.norm is None else self.norm(x)

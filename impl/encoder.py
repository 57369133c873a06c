"""The encoder (tutorial §1.2). Each layer lets the source words look at each other:

x = LayerNorm(x + SelfAttention(x))
x = LayerNorm(x + Linear(ReLU(Linear(x))))
"""

from copy import deepcopy

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from .attention import MultiheadAttention
from .checks import check_mask, check_positive, check_shape
from .fused import lean_relu


class TransformerEncoderLayer(nn.Module):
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

        self.linear1 = nn.Linear(word_emb_dim, dim_feedforward)
        self.activation = lean_relu if fused else torch.relu
        self.dropout = nn.Dropout(dropout_prob)
        self.linear2 = nn.Linear(dim_feedforward, word_emb_dim)
        self.dropout2 = nn.Dropout(dropout_prob)
        self.norm2 = nn.LayerNorm(word_emb_dim)

    def forward(
        self,
        src: Float[Tensor, "src batch width"],
        src_mask: Shaped[Tensor, "src src"] | None = None,
        src_key_padding_mask: Shaped[Tensor, "batch src"] | None = None,
    ) -> Float[Tensor, "src batch width"]:
        check_shape("src", src, src=None, batch=None, width=self.self_attn.word_emb_dim)
        check_mask("src_mask", src_mask, query=src.size(0), key=src.size(0))
        check_mask("src_key_padding_mask", src_key_padding_mask, batch=src.size(1), key=src.size(0))

        x = src
        x = self.norm1(x + self.dropout1(self.self_attn(x, x, x, src_key_padding_mask, src_mask)))
        fed_forward = self.linear2(self.dropout(self.activation(self.linear1(x))))  # wide in the middle
        output: Tensor = self.norm2(x + self.dropout2(fed_forward))
        return output


class TransformerEncoder(nn.Module):
    """`num_layers` independent copies of one layer in series, then `norm`."""

    __constants__ = ["norm"]

    def __init__(self, encoder_layer: nn.Module, num_layers: int, norm: nn.Module | None) -> None:
        super().__init__()
        check_positive(num_layers=num_layers)
        self.layers = nn.ModuleList(deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers = num_layers
        self.norm = norm

    def forward(
        self,
        src: Float[Tensor, "src batch width"],
        mask: Shaped[Tensor, "src src"] | None = None,
        src_key_padding_mask: Shaped[Tensor, "batch src"] | None = None,
    ) -> Float[Tensor, "src batch width"]:
        x = src
        for layer in self.layers:
            x = layer(x, mask, src_key_padding_mask)
        return x if self.norm is None else self.norm(x)

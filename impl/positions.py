"""Positional encoding (tutorial §1.4). Attention is blind to order, so each word's place is added to its vector:

PE(pos, 2i)     = sin(pos / 10000^(2i / width))
PE(pos, 2i + 1) = cos(pos / 10000^(2i / width))
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from .checks import check_positive, check_shape


def sinusoids(start: int, stop: int, width: int) -> Float[Tensor, "{stop}-{start} {width}"]:
    """Rows `start` to `stop` of the table, in float64: in float32 the angles of late positions lose three digits."""
    position = torch.arange(start, stop, dtype=torch.float64)[:, None]  # [length, 1]
    channel = torch.arange(width, dtype=torch.float64)  # [width]
    two_i = channel - channel % 2
    angle = position / 10000 ** (two_i / width)  # [length, width]
    return torch.where(channel == two_i, angle.sin(), angle.cos())


class PositionalEncoding(nn.Module):
    """Takes [batch, sequence, width], or [sequence, batch, width] with `batch_first=False`."""

    pe: Float[Tensor, "max_len 1 width"]

    def __init__(
        self, word_emb_dim: int, dropout: float = 0.1, max_len: int = 5000, *, batch_first: bool = True
    ) -> None:
        super().__init__()
        check_positive(word_emb_dim=word_emb_dim, max_len=max_len)
        self.batch_first = batch_first
        self.dropout = nn.Dropout(dropout)
        self.register_buffer("pe", sinusoids(0, max_len, word_emb_dim)[:, None, :].to(torch.get_default_dtype()))

    def forward(self, x: Float[Tensor, "rows columns width"]) -> Float[Tensor, "rows columns width"]:
        max_len, _, width = self.pe.shape
        axes = ("batch", "sequence") if self.batch_first else ("sequence", "batch")
        check_shape("x", x, **dict.fromkeys(axes), width=width)
        length = x.size(axes.index("sequence"))
        if length > max_len:
            raise ValueError(f"x has {length} positions, expected at most max_len={max_len}")
        pe = self.pe[:length]  # [sequence, 1, width]: every sentence of the batch gets the same rows
        encoded: Tensor = self.dropout(x + (pe.transpose(0, 1) if self.batch_first else pe))
        return encoded

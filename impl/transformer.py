"""The tutorial's model (§2.2): from a source sentence and the words translated so far, score the next word."""

from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from .checks import check_shape
from .decoder import TransformerDecoder, TransformerDecoderLayer
from .encoder import TransformerEncoder, TransformerEncoderLayer
from .positions import PositionalEncoding


class Transformer(nn.Module):
    """The head reads all target positions at once, so every target is padded to `tgt_sequence_size`."""

    def __init__(
        self,
        src_vocab_size: int,
        tgt_vocab_size: int,
        tgt_sequence_size: int,
        word_emb_dim: int = 32,
        nhead: int = 1,
        num_encoder_layers: int = 2,
        num_decoder_layers: int = 2,
        dim_feedforward: int = 128,
        dropout_prob: float = 0.1,
        *,
        fused: bool = False,
    ) -> None:
        super().__init__()
        self.tgt_sequence_size = tgt_sequence_size
        self.src_word_emb = nn.Embedding(src_vocab_size, word_emb_dim)
        self.tgt_word_emb = nn.Embedding(tgt_vocab_size, word_emb_dim)
        self.position_encoding = PositionalEncoding(word_emb_dim, dropout_prob)
        encoder_layer = TransformerEncoderLayer(word_emb_dim, nhead, dim_feedforward, dropout_prob, fused=fused)
        self.encoder = TransformerEncoder(encoder_layer, num_encoder_layers, nn.LayerNorm(word_emb_dim))
        decoder_layer = TransformerDecoderLayer(word_emb_dim, nhead, dim_feedforward, dropout_prob, fused=fused)
        self.decoder = TransformerDecoder(decoder_layer, num_decoder_layers, nn.LayerNorm(word_emb_dim))
        self.generator = nn.Linear(word_emb_dim * tgt_sequence_size, tgt_vocab_size)

    def forward(
        self,
        src: Int[Tensor, "batch src"],
        tgt: Int[Tensor, "batch tgt"],
        src_mask: Shaped[Tensor, "src src"] | None = None,
        tgt_mask: Shaped[Tensor, "tgt tgt"] | None = None,
        memory_mask: Shaped[Tensor, "tgt src"] | None = None,
        src_key_padding_mask: Shaped[Tensor, "batch src"] | None = None,
        tgt_key_padding_mask: Shaped[Tensor, "batch tgt"] | None = None,
        memory_key_padding_mask: Shaped[Tensor, "batch src"] | None = None,
    ) -> Float[Tensor, "batch vocab"]:
        """Logits: their softmax is the probability of each next word."""
        check_shape("src", src, batch=None, src=None)
        check_shape("tgt", tgt, batch=src.size(0), tgt_sequence_size=self.tgt_sequence_size)
        if memory_key_padding_mask is None:
            memory_key_padding_mask = src_key_padding_mask  # a source <pad> is still padding once it is encoded

        # The stacks are sequence first, as in torch.nn.
        source = self.position_encoding(self.src_word_emb(src)).transpose(0, 1)  # [src, batch, width]
        target = self.position_encoding(self.tgt_word_emb(tgt)).transpose(0, 1)  # [tgt, batch, width]
        memory = self.encoder(source, src_mask, src_key_padding_mask)  # [src, batch, width]
        output = self.decoder(target, memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        logits: Tensor = self.generator(output.transpose(0, 1).flatten(start_dim=1))  # from [batch, tgt * width]
        return logits

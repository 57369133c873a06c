"""The model that a real corpus needs, from the tutorial's blocks.

The tutorial's head reads a target of one fixed length and scores one word. This head scores the next word at every
position, so one pass learns a whole sentence of any length. A causal mask keeps each position from seeing its answer.
"""

from collections.abc import Callable

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from .cache import Cache
from .checks import check_shape
from .decoder import TransformerDecoder, TransformerDecoderLayer
from .dictionary import PAD
from .encoder import TransformerEncoder, TransformerEncoderLayer
from .masks import additive, get_padding_mask, get_upper_triangular
from .positions import sinusoids


class Translator(nn.Module):
    """Sentences are padded on the right, and the model makes its own masks."""

    def __init__(
        self,
        src_vocab_size: int,
        tgt_vocab_size: int,
        word_emb_dim: int,
        nhead: int,
        num_layers: int,
        dim_feedforward: int,
        dropout_prob: float = 0.1,
        *,
        fused: bool = True,
    ) -> None:
        super().__init__()
        self.src_word_emb = nn.Embedding(src_vocab_size, word_emb_dim)
        self.tgt_word_emb = nn.Embedding(tgt_vocab_size, word_emb_dim)
        self.dropout = nn.Dropout(dropout_prob)
        encoder_layer = TransformerEncoderLayer(word_emb_dim, nhead, dim_feedforward, 0.0, fused=fused)
        decoder_layer = TransformerDecoderLayer(word_emb_dim, nhead, dim_feedforward, 0.0, fused=fused)
        # As in the paper, only the embeddings and each sublayer's output drop out. The rest is slow on a CPU.
        encoder_layer.dropout1.p = encoder_layer.dropout2.p = dropout_prob
        decoder_layer.dropout1.p = decoder_layer.dropout2.p = decoder_layer.dropout3.p = dropout_prob
        self.encoder = TransformerEncoder(encoder_layer, num_layers, norm=None)
        self.decoder = TransformerDecoder(decoder_layer, num_layers, norm=None)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()  # the layers of a stack start as equal copies
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight, std=word_emb_dim**-0.5)

    def forward(self, src: Int[Tensor, "batch src"], tgt: Int[Tensor, "batch tgt"]) -> Float[Tensor, "batch tgt vocab"]:
        """At each position of `tgt`, the logits of the word after it."""
        return self.decode(src, tgt, self.encode(src))

    def encode(self, src: Int[Tensor, "batch src"]) -> Float[Tensor, "src batch width"]:
        check_shape("src", src, batch=None, src=None)
        memory: Tensor = self.encoder(self.embed(self.src_word_emb, src), src_key_padding_mask=get_padding_mask(src))
        return memory

    def decode(
        self,
        src: Int[Tensor, "batch src"],
        tgt: Int[Tensor, "batch tgt"],
        memory: Float[Tensor, "src batch width"],
        cache: Cache | None = None,
    ) -> Float[Tensor, "batch new vocab"]:
        """Logits for the positions of `tgt` that `cache` has not seen: all of them, if there is none."""
        check_shape("tgt", tgt, batch=src.size(0), tgt=None)
        start = 0 if cache is None else cache.length(self.decoder.layers[0].get_submodule("self_attn"))
        # The causal mask also hides the target's padding, which comes after every real word. The last word sees all.
        causal = get_upper_triangular(tgt.size(1), device=tgt.device)[start:] if start < tgt.size(1) - 1 else None
        output = self.decoder(
            self.embed(self.tgt_word_emb, tgt[:, start:], start),
            memory[:0] if start else memory,  # after the first call, the cache holds the whole source
            tgt_mask=causal,
            memory_key_padding_mask=additive(get_padding_mask(src), memory.dtype),
            cache=cache,
        )
        # The head shares the embedding's matrix: a word's score is how well its vector matches the output.
        return F.linear(output.transpose(0, 1), self.tgt_word_emb.weight)

    def embed(
        self, word_emb: nn.Embedding, ids: Int[Tensor, "batch length"], start: int = 0
    ) -> Float[Tensor, "length batch width"]:
        """sqrt(width) * word vector + PE(position), where the first word stands at position `start`."""
        width = word_emb.embedding_dim
        words = word_emb(ids.T) * width**0.5
        embedded: Tensor = self.dropout(words + sinusoids(start, start + ids.size(1), width).to(words)[:, None, :])
        return embedded


def translation_loss(
    model: Callable[[Tensor, Tensor], Tensor],
    src: Int[Tensor, "batch src"],
    tgt: Int[Tensor, "batch tgt"],
    label_smoothing: float = 0.0,
) -> Float[Tensor, ""]:
    """Teacher forcing: the mean of -log P(word | source, the true words before it) over the real words of `tgt`.

    input   <bos>  我  是    钢铁  侠
    label   我     是  钢铁  侠    <eos>
    """
    logits = model(src, tgt[:, :-1])  # [batch, tgt - 1, vocab]
    labels = tgt[:, 1:]  # [batch, tgt - 1]
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=PAD, label_smoothing=label_smoothing)

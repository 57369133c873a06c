"""Faults in how the whole model joins embeddings, stacks and head."""

from catalogue.base import Model
from catalogue.entry import fault


@fault("model.word-order-matters")
class SourceWithoutPositions(Model):
    """The source gets no positional encoding, so its word order is invisible."""

    def embed_source(self, src):
        return self.src_word_emb(src)


@fault("head.reads-the-whole-decoder-output")
class TargetWithoutPositions(Model):
    """The target gets no positional encoding."""

    def embed_target(self, tgt):
        return self.tgt_word_emb(tgt)


@fault("model.word-order-matters")
class PositionsAfterTheTranspose(Model):
    """The source is already sequence first when the batch-first positional encoding gets it (E1)."""

    def embed_source(self, src):
        return self.position_encoding(self.src_word_emb(src.T)).transpose(0, 1)


@fault("call.rows-are-independent")
class BatchFirstDataInTheEncoder(Model):
    """The sequence-first encoder gets batch-first data and no masks, so words attend across sentences."""

    def encode(self, source, pairs, padding):
        return self.encoder(source.transpose(0, 1)).transpose(0, 1)


@fault("call.rows-are-independent")
class LayoutChangedByReshape(Model):
    """The embeddings are made sequence first by a reshape, not a transpose."""

    def lay_out(self, x):
        return x.reshape(x.size(1), len(x), -1)


@fault("call.rows-are-independent")
class HeadReadsAcrossRows(Model):
    """The decoder's output is flattened for the head while it is still sequence first."""

    def flatten(self, output):
        return output.reshape(output.size(1), -1)


@fault("parameters.all-are-trained")
class EncoderNeverRead(Model):
    """The decoder attends to the source's embeddings, and the encoder's output is thrown away."""

    def encode(self, source, pairs, padding):
        self.encoder(source, pairs, padding)
        return source


@fault("model.reads-source-and-target")
class SourceNeverRead(Model):
    """The decoder gets the target as its memory."""

    def decode(self, target, memory, tgt_mask, memory_mask, tgt_padding, memory_padding):
        return self.decoder(target, target, tgt_mask, None, tgt_padding, tgt_padding)


@fault("parameters.all-are-trained")
class TargetEmbeddingUsedForBoth(Model):
    """The source is looked up in the target's embedding, and its own is never used."""

    def embed_source(self, src):
        return self.position_encoding(self.tgt_word_emb(src))


@fault("head.source-padding-masks-cross-attention", "contract")
class SourcePaddingReachesCrossAttention(Model):
    """The source's padding mask goes to the encoder but not to the cross-attention (E5)."""

    def memory_padding(self, of_source, given):
        return given


@fault("model.extra-padding-changes-nothing")
class SourcePaddingReachesTheEncoder(Model):
    """The source's padding mask goes to the cross-attention but not to the encoder."""

    def encode(self, source, pairs, padding):
        return self.encoder(source, pairs)


@fault("model.extra-padding-changes-nothing")
class MemoryPaddingInverted(Model):
    """The cross-attention gets the source's padding mask with the opposite meaning to the encoder's."""

    def memory_padding(self, of_source, given):
        return ~of_source if given is None and of_source is not None else given


@fault("torch.same-whole-model")
class TargetMaskNotPassed(Model):
    """The model takes `tgt_mask` and does not hand it to the decoder."""

    def decode(self, target, memory, tgt_mask, *masks):
        return self.decoder(target, memory, None, *masks)


@fault("head.returns-logits", "contract")
class SoftmaxInsideTheModel(Model):
    """The model returns probabilities, not logits (E13)."""

    def predict(self, features):
        return self.generator(features).softmax(-1)

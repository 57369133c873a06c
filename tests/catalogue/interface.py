"""Breaches of what `impl` promises its callers: arguments, parts, options and refusals."""

import torch
from torch import nn

from catalogue.base import Attention, Encoder, EncoderLayer, Layer, Model, Positions, Stack
from catalogue.entry import fault
from transformer_spec import impl


@fault("errors.masks-are-bool-or-float", "contract")
class IntegerMaskAdded(Attention):
    """An integer mask is added to the scores instead of being refused (E19)."""

    def forward(self, query, key, value, key_padding_mask=None, attn_mask=None, **options):
        if attn_mask is not None and attn_mask.dtype != torch.bool:
            attn_mask = attn_mask.to(query)
        return super().forward(query, key, value, key_padding_mask, attn_mask, **options)


@fault("errors.masks-must-fit", "contract")
class MaskBroadcasts(Attention):
    """A mask of the wrong shape is broadcast instead of being refused (E7, E19)."""

    def accepts(self, query, key, value, padding, pairs, cache=None):
        return super().accepts(query, key, value, padding, None, cache)


@fault("errors.inputs-must-fit", "contract")
class KeyBatchBroadcasts(Attention):
    """Keys of another batch size than the query's are not refused (E19)."""

    def accepts(self, query, key, value, *masks):
        return key.shape[1:] == (1, self.word_emb_dim) or super().accepts(query, key, value, *masks)


@fault("errors.heads-must-divide-the-width", "contract")
class WidthRoundedDownToTheHeads(Attention):
    """A head count that does not divide the width is accepted, and the spare features are lost."""

    def __init__(self, word_emb_dim, nheads, *args, **options):
        super().__init__(word_emb_dim - (word_emb_dim % nheads if nheads > 0 else 0), nheads, *args, **options)


@fault("errors.sizes-must-be-positive", "contract")
class EmptyStackGetsOneLayer(Encoder):
    """A stack of no layers is not refused."""

    def __init__(self, encoder_layer, num_layers, norm):
        super().__init__(encoder_layer, max(num_layers, 1), norm)


@fault("errors.max-len-bounds-the-sequence", "contract")
class PositionsWrapAround(Positions):
    """A sentence longer than `max_len` is accepted, and its positions start over (E1)."""

    def accepts(self, x):
        return super().accepts(x[:1, :1])

    def rows(self, x):
        return self.pe[torch.arange(x.size(1)) % len(self.pe), 0]


@fault("errors.the-target-has-a-fixed-length", "contract")
class LongTargetBecomesTwoRows(Model):
    """A target of twice the head's length is read as two sentences (E11)."""

    def accepts(self, src, tgt):
        return super().accepts(src, tgt[..., : self.tgt_sequence_size])

    def flatten(self, output):
        return super().flatten(output).view(-1, self.generator.in_features)


@fault("names.calls-are-the-tutorials", "contract")
class MaskArgumentsSwapped(EncoderLayer):
    """The encoder layer takes its padding mask first."""

    def forward(self, src, src_key_padding_mask=None, src_mask=None):
        return super().forward(src, src_mask, src_key_padding_mask)


@fault("names.constructors-are-the-tutorials", "contract")
class DatasetArgumentsRenamed(impl.Dataset):
    """The dataset's arguments do not have the tutorial's names."""

    def __init__(self, source, target, corpus, source_length=8, target_length=8):
        super().__init__(source, target, corpus, source_length, target_length)


@fault("names.layers-have-the-tutorials-parts", "contract")
class LayerKeepsItsRateFromTheAttention(Layer):
    """The layer does not hand its dropout rate to the self-attention."""

    def setup(self):
        self.self_attn.dropout_prob = 0.0


@fault("names.stacks-hold-copies-of-one-layer", "contract")
class StackRedrawsItsLayers(Stack):
    """The stack draws new weights, so those of the layer that it was given are lost."""

    def setup(self):
        for module in self.layers.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()


@fault("names.the-final-norm-is-optional", "contract")
class FinalNormSuppliedByDefault(Stack):
    """With `norm=None`, the stack normalises all the same."""

    def finish(self, x):
        return nn.functional.layer_norm(x, x.shape[-1:]) if self.norm is None else self.norm(x)


@fault("names.positions-take-either-layout", "contract")
class LayoutOptionIgnored(Positions):
    """`batch_first=False` has no effect (E1)."""

    def setup(self):
        super().setup()
        self.batch_first = True


@fault("names.the-model-is-built-as-asked", "contract")
class PositionsKeepTheDefaultRate(Model):
    """The model does not hand its dropout rate to the positional encoding."""

    def setup(self):
        self.position_encoding.dropout.p = 0.1


@fault("names.fused-attention-is-opt-in", "contract")
class FusedOptionIgnored(Attention):
    """`fused=True` has no effect."""

    def setup(self):
        self.fused = False


@fault("head.attention-maps-on-request", "contract", replaces="attention_maps")
def maps_made_without_masks(model, *inputs, **masks):
    """The attention maps come from a pass without the masks."""
    return impl.attention_maps(model, *inputs)


@fault("names.arguments-go-by-name", "contract", replaces="get_upper_triangular")
def size_by_position_only(size, /, *, device=None):
    """`size=` cannot be given by name."""
    return impl.get_upper_triangular(size, device=device)

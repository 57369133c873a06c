"""A correct model whose forward pass is cut into steps, so that a fault is one overridden step.

It takes constructors and attribute names from `impl`'s public classes, and none of their arithmetic. Arguments that
it does not accept go to `impl`'s own `forward`, which refuses them in its own words. So does `fused=True`.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from transformer_spec import impl


def fits(tensor, *sizes):
    """An absent tensor fits anything, and any size fits None."""
    if tensor is None:
        return True
    return tensor.dim() == len(sizes) and all(size in (None, n) for size, n in zip(sizes, tensor.shape, strict=True))


class Part(nn.Module):
    classes = {}  # each stock class: its stand-in in the same package

    def adopt(self):
        """Turn the stock modules that `impl`'s constructor built into stand-ins. Their weights stay as drawn."""

        def visit(module):
            for child in module.children():
                visit(child)
            if type(module) in self.classes:
                module.__class__ = self.classes[type(module)]
                module.setup()

        visit(self)
        self.setup()

    def setup(self):
        """The last step of construction."""


class Attention(Part, impl.MultiheadAttention):
    kind = "attention"
    axis = -1

    def forward(self, query, key, value, key_padding_mask=None, attn_mask=None, *, need_weights=False, cache=None):
        arguments = query, key, value, key_padding_mask, attn_mask
        if self.fused or not self.accepts(*arguments, cache):
            return super().forward(*arguments, need_weights=need_weights, cache=cache)
        q, k, v = self.split_all(*self.project(query, key, value))  # [batch, heads, length, head width]
        k, v = self.remember(k, v, cache)
        mask = self.mask(key_padding_mask, attn_mask, q.new_zeros(*q.shape[:3], k.size(2)))
        heads, weights = self.attend(q, k, v, mask)
        output = self.join(self.merge(heads))
        return (output, self.report(weights)) if need_weights else output

    def accepts(self, query, key, value, padding, pairs, cache=None):
        if not (fits(query, None, None, self.word_emb_dim) and fits(key, None, *query.shape[1:])):
            return False
        keys = len(key) + (0 if cache is None else cache.length(self))
        typed = all(mask is None or mask.dtype == torch.bool or mask.is_floating_point() for mask in (padding, pairs))
        return typed and fits(value, *key.shape) and fits(padding, key.size(1), keys) and fits(pairs, len(query), keys)

    def project(self, query, key, value):
        return self.q_in_proj(query), self.k_in_proj(key), self.v_in_proj(value)

    def split_all(self, q, k, v):
        return self.split(q), self.split(k), self.split(v)

    def split(self, x):
        return x.unflatten(-1, (self.num_heads, -1)).permute(1, 2, 0, 3)

    def remember(self, k, v, cache):
        return (k, v) if cache is None else cache.extend(self, k, v)

    def mask(self, padding, pairs, total):
        """Both masks as one addend to the scores, [batch, heads, query, key]."""
        if padding is not None:
            total = total + self.place_padding(self.additive(padding, total))
        if pairs is not None:
            total = total + self.place_pairs(self.additive(pairs, total))
        return total

    def additive(self, mask, like):
        return mask.to(like) if mask.is_floating_point() else like.new_zeros(mask.shape).masked_fill(mask, -torch.inf)

    def place_padding(self, padding):
        return padding[:, None, None, :]

    def place_pairs(self, pairs):
        return pairs

    def attend(self, q, k, v, mask):
        weights = self.drop(self.weigh(self.score(q, k) * self.scale(), mask))
        return self.gather(weights, v), weights

    def score(self, q, k):
        return q @ k.mT

    def scale(self):
        return self.head_dim**-0.5

    def weigh(self, scores, mask):
        return self.normalise(self.hide(scores, mask))

    def hide(self, scores, mask):
        return scores + mask

    def normalise(self, scores):
        empty = scores.isneginf().all(self.axis, keepdim=True)
        return scores.masked_fill(empty, 0).softmax(self.axis).masked_fill(empty, 0)

    def drop(self, weights):
        return F.dropout(weights, self.dropout_prob, self.training)

    def gather(self, weights, v):
        return weights @ v

    def merge(self, heads):
        return heads.permute(2, 0, 1, 3).flatten(2)

    def join(self, x):
        return self.out_proj(x)

    def report(self, weights):
        return weights


class Norm(Part, nn.LayerNorm):
    kind = "encoder_layer"
    axis = -1

    def forward(self, x):
        return self.affine(self.centre(x) / self.spread(self.variance(x)))

    def centre(self, x):
        return x - x.mean(self.axis, keepdim=True)

    def variance(self, x):
        return x.var(self.axis, correction=0, keepdim=True)

    def spread(self, variance):
        return (variance + self.eps).sqrt()

    def affine(self, x):
        return x * self.weight + self.bias


class Layer(Part):
    """What both layers share. A block is a sublayer with its dropout and its norm."""

    kind = "encoder_layer"

    def chain(self, x, blocks):
        for block in blocks:
            x = self.residual(x, *block)
        return x

    def residual(self, x, sublayer, dropout, norm):
        return norm(x + dropout(sublayer(x)))

    def attend(self, x, padding, pairs, **cache):
        return self.self_attn(x, x, x, padding, pairs, **cache)

    def feed_forward(self, x):
        return self.narrow(self.dropout(self.activate(self.widen(x))))

    def widen(self, x):
        return self.linear1(x)

    def activate(self, x):
        return self.activation(x)

    def narrow(self, x):
        return self.linear2(x)


class EncoderLayer(Layer, impl.TransformerEncoderLayer):
    def forward(self, src, src_mask=None, src_key_padding_mask=None):
        if not self.self_attn.accepts(src, src, src, src_key_padding_mask, src_mask):
            return super().forward(src, src_mask, src_key_padding_mask)
        attend = partial(self.attend, padding=src_key_padding_mask, pairs=src_mask)
        return self.chain(src, [(attend, self.dropout1, self.norm1), (self.feed_forward, self.dropout2, self.norm2)])


class DecoderLayer(Layer, impl.TransformerDecoderLayer):
    kind = "decoder_layer"

    def forward(
        self,
        tgt,
        memory,
        tgt_mask=None,
        memory_mask=None,
        tgt_key_padding_mask=None,
        memory_key_padding_mask=None,
        *,
        cache=None,
    ):
        if not (
            self.self_attn.accepts(tgt, tgt, tgt, tgt_key_padding_mask, tgt_mask, cache)
            and self.multihead_attn.accepts(tgt, memory, memory, memory_key_padding_mask, memory_mask, cache)
        ):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return super().forward(tgt, memory, *masks, cache=cache)
        attend = partial(self.attend, padding=tgt_key_padding_mask, pairs=tgt_mask, cache=cache)
        consult = partial(self.consult, memory=memory, padding=memory_key_padding_mask, pairs=memory_mask, cache=cache)
        sublayers, dropouts = (attend, consult, self.feed_forward), (self.dropout1, self.dropout2, self.dropout3)
        return self.chain(tgt, list(zip(sublayers, dropouts, (self.norm1, self.norm2, self.norm3), strict=True)))

    def consult(self, x, memory, padding, pairs, **cache):
        return self.multihead_attn(x, memory, memory, padding, pairs, **cache)


class Stack(Part):
    kind = "encoder"

    def chain(self, x, layers):
        """Each of `layers` already has its memory and masks."""
        for layer in layers:
            x = layer(x)
        return x

    def bind(self, *arguments, **cache):
        return [lambda x, layer=layer: layer(x, *arguments, **cache) for layer in self.layers]

    def finish(self, x):
        return x if self.norm is None else self.norm(x)


class Encoder(Stack, impl.TransformerEncoder):
    def forward(self, src, mask=None, src_key_padding_mask=None):
        return self.finish(self.chain(src, self.bind(mask, src_key_padding_mask)))


class Decoder(Stack, impl.TransformerDecoder):
    kind = "decoder"

    def forward(
        self,
        tgt,
        memory,
        tgt_mask=None,
        memory_mask=None,
        tgt_key_padding_mask=None,
        memory_key_padding_mask=None,
        *,
        cache=None,
    ):
        layers = self.bind(memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask, cache=cache)
        return self.finish(self.chain(tgt, layers))


class Positions(Part, impl.PositionalEncoding):
    kind = "positional"
    base = 10000
    waves = torch.sin, torch.cos

    def setup(self):
        max_len, _, width = self.pe.shape
        position, channel = (torch.arange(size, dtype=torch.float64) for size in (max_len, width))
        self.keep(self.table(self.angle(position[:, None], self.exponent(channel, width)))[:, None].to(self.pe))

    def exponent(self, channel, width):
        return 2 * (channel // 2) / width

    def angle(self, position, exponent):
        return position / self.base**exponent

    def table(self, angle):
        return torch.where(torch.arange(angle.size(1)) % 2 == 0, self.waves[0](angle), self.waves[1](angle))

    def keep(self, table):
        self.pe = table

    def forward(self, x):
        if not self.accepts(x):
            return super().forward(x)
        flip = (lambda x: x) if self.batch_first else (lambda x: x.transpose(0, 1))
        return flip(self.encode(flip(x)))

    def accepts(self, x):
        return fits(x, None, None, self.pe.size(2)) and x.size(1 if self.batch_first else 0) <= len(self.pe)

    def encode(self, x):
        return self.dropout(self.add(x, self.rows(x)))

    def rows(self, x):
        return self.pe[: x.size(1), 0]

    def add(self, x, rows):
        return x + rows


class Model(Part, impl.Transformer):
    kind = "model"

    def forward(
        self,
        src,
        tgt,
        src_mask=None,
        tgt_mask=None,
        memory_mask=None,
        src_key_padding_mask=None,
        tgt_key_padding_mask=None,
        memory_key_padding_mask=None,
    ):
        if not self.accepts(src, tgt):
            return super().forward(src, tgt)
        source, target = self.embed_source(src), self.embed_target(tgt)
        memory = self.encode(self.lay_out(source), src_mask, src_key_padding_mask)
        memory_padding = self.memory_padding(src_key_padding_mask, memory_key_padding_mask)
        output = self.decode(self.lay_out(target), memory, tgt_mask, memory_mask, tgt_key_padding_mask, memory_padding)
        return self.predict(self.flatten(output))

    def accepts(self, src, tgt):
        return fits(src, None, None) and fits(tgt, len(src), self.tgt_sequence_size)

    def embed_source(self, src):
        return self.position_encoding(self.src_word_emb(src))

    def embed_target(self, tgt):
        return self.position_encoding(self.tgt_word_emb(tgt))

    def lay_out(self, x):
        return x.transpose(0, 1)

    def encode(self, source, pairs, padding):
        return self.encoder(source, pairs, padding)

    def memory_padding(self, of_source, given):
        return of_source if given is None else given

    def decode(self, target, memory, *masks):
        return self.decoder(target, memory, *masks)

    def flatten(self, output):
        return output.transpose(0, 1).flatten(1)

    def predict(self, features):
        return self.generator(features)


STEPWISE = {
    nn.LayerNorm: Norm,
    impl.MultiheadAttention: Attention,
    impl.TransformerEncoderLayer: EncoderLayer,
    impl.TransformerDecoderLayer: DecoderLayer,
    impl.TransformerEncoder: Encoder,
    impl.TransformerDecoder: Decoder,
    impl.PositionalEncoding: Positions,
    impl.Transformer: Model,
}

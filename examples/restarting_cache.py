"""A decoder in the style of Llama that trains without a fault, and generates something else than it learnt."""

import torch

from transformer_spec.impl import modern
from transformer_spec.impl.modern.attention import Attention, blocked_keys, rotate


class SelfAttention(Attention):
    def forward(self, x, key_padding_mask=None, cache=None):
        q, k, v = (self.split_heads(project(x)) for project in (self.query, self.key, self.value))
        positions = torch.arange(x.size(1))
        q, k = rotate(q, positions, 100_000), rotate(k, positions, 100_000)
        if cache is not None:
            k, v = cache.extend(self, k, v)
        keys = k.size(2)
        seen = ~blocked_keys(torch.arange(keys - x.size(1), keys), keys, None, key_padding_mask)
        heads = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return self.out(heads.transpose(1, 2).flatten(2))


class Model(modern.Decoder):
    def __init__(self):
        super().__init__(modern.Config(vocab_size=50, width=48, depth=2, heads=6, key_heads=2, head_width=8, hidden=80))
        for layer in self.layers:
            layer.attention = SelfAttention(self.config)

"""torch.nn's modules, holding the weights of ours."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from transformer_spec.impl import Cache, Translator, get_padding_mask, get_upper_triangular


def copy_weights(ours: nn.Module, theirs: nn.Module) -> None:
    """The names are the same, except that torch packs the three input projections into one."""
    weights = ours.state_dict()

    def weight(name: str) -> Tensor:
        attention, packed, suffix = name.partition("in_proj_")
        return torch.cat([weights[f"{attention}{x}_in_proj.{suffix}"] for x in "qkv"]) if packed else weights[name]

    theirs.load_state_dict({name: weight(name) for name in theirs.state_dict()})


class TorchTranslator(nn.Module):
    """A translator's embeddings and head around nn.Transformer, with its weights and its dropout rates."""

    embed, forward = Translator.embed, Translator.forward

    def __init__(self, ours: Translator) -> None:
        super().__init__()
        self.src_word_emb, self.tgt_word_emb, self.dropout = copy.deepcopy(
            (ours.src_word_emb, ours.tgt_word_emb, ours.dropout)
        )
        layer, depth = ours.encoder.layers[0], ours.encoder.num_layers
        sizes = layer.linear1.in_features, layer.self_attn.num_heads, depth, depth, layer.linear1.out_features
        self.core = nn.Transformer(*sizes, dropout=0.0, batch_first=True)
        self.core.encoder.norm = self.core.decoder.norm = None
        self.core.encoder.use_nested_tensor = False  # a prototype that warns
        for name, module in self.core.named_modules():
            if isinstance(module, nn.Dropout):
                module.p = ours.get_submodule(name).p
        copy_weights(ours, self.core)

    def encode(self, src: Tensor) -> Tensor:
        source = self.embed(self.src_word_emb, src).transpose(0, 1)
        return self.core.encoder(source, src_key_padding_mask=get_padding_mask(src))

    def decode(self, src: Tensor, tgt: Tensor, memory: Tensor, cache: Cache | None = None) -> Tensor:
        """torch has no cache, so it runs the whole prefix. When decoding, it is spared the head at old positions."""
        target, causal = self.embed(self.tgt_word_emb, tgt).transpose(0, 1), get_upper_triangular(tgt.size(1))
        output = self.core.decoder(
            target, memory, causal, memory_key_padding_mask=get_padding_mask(src), tgt_is_causal=True
        )
        return F.linear(output if cache is None else output[:, -1:], self.tgt_word_emb.weight)

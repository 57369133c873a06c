"""The whole tutorial model, run from one set of weights in two ways: by `impl`, and by torch.nn alone."""

import warnings
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from transformer_spec.core.case import future
from transformer_spec.core.oracle import reference_path

TABLE = "position_encoding.pe"
PAD = 2


def load(impl, sizes, weights):
    """`impl`'s model in float64 and eval mode, holding the weights and the first rows of their table."""
    with torch.random.fork_rng([]):
        model = impl.Transformer(**sizes).double().eval()
    own = model.state_dict()
    assert own.keys() == weights.keys(), f"only the model or the golden has {sorted(own.keys() ^ weights.keys())}"
    own[TABLE] = own[TABLE][: len(weights[TABLE])]
    for name, weight in weights.items():
        assert own[name].shape == weight.shape, f"{name} has shape {list(own[name].shape)}, not {list(weight.shape)}"
        own[name].copy_(weight)
    return model


def our_results(impl, model, masking, src, tgt):
    masks = impl.masks_for(masking, src, tgt)
    return {"logits": model(src, tgt, **masks), **impl.attention_maps(model, src, tgt, **masks)}


def torch_masks(masking, src, tgt):
    """nn.Transformer's mask arguments in one of the tutorial's three settings."""
    padding = {"src_key_padding_mask": src == PAD, "memory_key_padding_mask": src == PAD}
    return {
        "none": {},
        "padding": padding | {"tgt_key_padding_mask": tgt == PAD},
        "triangular": {"tgt_mask": future(tgt.size(1), tgt.size(1))},
    }[masking]


def torch_results(sizes, weights, src, tgt, masks):
    """The logits and attention maps of embeddings + table + nn.Transformer + head. Gradients reach `weights`."""
    weights = {name: weight.double() for name, weight in weights.items()}
    names = "word_emb_dim", "nhead", "num_encoder_layers", "num_decoder_layers", "dim_feedforward"
    with warnings.catch_warnings(action="ignore"):  # that an odd number of heads rules out a path that is off anyway
        core = nn.Transformer(*(sizes[name] for name in names), dropout=0.0, batch_first=True, device="meta")
    maps = {}

    def record(name, attention, args, kwargs):
        _, maps[name] = attention.forward(*args, **kwargs | {"need_weights": True, "average_attn_weights": False})

    for name, module in core.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            module.register_forward_pre_hook(partial(record, name), with_kwargs=True)

    def parameter(name):
        """The names are torch's own, except that torch packs the three input projections into one."""
        attention, packed, suffix = name.partition("in_proj_")
        return torch.cat([weights[f"{attention}{x}_in_proj.{suffix}"] for x in "qkv"]) if packed else weights[name]

    def embed(side, ids):
        return weights[f"{side}_word_emb.weight"][ids] + weights[TABLE][: ids.size(1), 0]

    parameters = {name: parameter(name) for name, _ in core.named_parameters()}
    options = masks | {"src_is_causal": False, "tgt_is_causal": False}
    with reference_path():
        output = torch.func.functional_call(core, parameters, (embed("src", src), embed("tgt", tgt)), options)
    return {"logits": F.linear(output.flatten(1), weights["generator.weight"], weights["generator.bias"]), **maps}

"""Every causal language model of the installed transformers, built at a tiny size with seeded weights.

A model's stock configuration is shrunk field by field, by what the field's name means. All else keeps its stock value,
so the model keeps its design: its norms, its rotary scheme, its windows and its constants.
"""

import dataclasses
import hashlib

import torch
import transformers as hf
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

WORDS, WIDTH, HEADS, KEY_HEADS, HEAD = 101, 96, 6, 2, 16
MOST_LAYERS = 4
MOST_PARAMETERS = 5_000_000
DEPTHS = "num_hidden_layers num_layers n_layer n_layers decoder_layers num_decoder_layers num_blocks"

# The sizes differ, so that no two axes can be confused.
MEANINGS = {
    WORDS: "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input output_vocab_size"
    " audio_vocab_size pronunciation_vocab_size shape_vocab_size ngram_vocab_size_base",
    WIDTH: "hidden_size d_model n_embd emb_dim embed_dim embedding_dim word_embed_proj_dim lru_width input_size"
    " attention_hidden_size ple_embed_dim adapter_in_dim adapter_input_size",
    HEADS: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads"
    " num_attention_heads_per_layer linear_num_heads linear_num_value_heads mamba_num_heads",
    KEY_HEADS: "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads linear_num_key_heads"
    " num_query_groups topk_group encoder_layers num_encoder_layers o_groups",
    HEAD: "head_dim d_head d_kv dim_head kv_channels attention_head_size swa_head_dim mamba_head_dim linear_head_dim"
    " mamba_d_head linear_key_head_dim linear_value_head_dim",
    2 * WIDTH: "mamba_d_ssm",
    80: "intermediate_size ffn_dim ffn_hidden_size d_ff d_inner dff dim_ff decoder_ffn_dim encoder_ffn_dim"
    " feed_forward_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"
    " mlp_only_intermediate_size",
    40: "moe_intermediate_size expert_ffn_hidden_size",
    56: "shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size"
    " moe_shared_expert_intermediate_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts",
    3: "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts",
    28: "kv_lora_rank",
    36: "q_lora_rank o_lora_rank",
    12: "qk_nope_head_dim rotary_dim mamba_n_heads",
    10: "qk_rope_head_dim",
    14: "v_head_dim",
    32: "embedding_size input_embedding_size output_embedding_size pronunciation_embed_dim shape_embed_dim"
    " hidden_size_per_layer_input global_head_dim index_head_dim indexer_head_dim router_hidden_size",
    18: "mamba_d_state state_size ssm_state_size laurel_rank adapter_rank hc_lowrank gated_norm_rank"
    " mamba_dt_rank time_step_rank loop_gate_rank",
    4: "n_group num_expert_group index_n_heads index_num_heads indexer_n_heads zero_expert_num",
    1: "first_k_dense_replace num_dense_layers n_groups mamba_n_groups",
}
SIZES = {field: size for size, fields in MEANINGS.items() for field in fields.split()}

EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3}
SHARING = {  # the last two layers reuse the keys of the first two
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "intermediate_size": 80,
    "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
}

# What the names cannot tell: sizes that a model ties to each other, and fields that its stock configuration omits.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "codegen": {"n_head": 8, "rotary_dim": 6},
    "deepseek_v2": EXPERTS,
    "dory": {
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "num_hidden_layers": 3,
        "layer_types": None,
    },
    "dots1": EXPERTS | {"n_shared_experts": 1},
    "dbrx": {
        "attn_config": {"kv_n_heads": KEY_HEADS, "rope_theta": 10_000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": 80, "moe_num_experts": 8, "moe_top_k": 3},
    },
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None},
    "longcat_flash": {"head_dim": 10},
    "mimo_v2_flash": {"num_attention_heads": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "gemma3n_text": SHARING,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": HEAD},
    "hunyuan_v1_moe": {"head_dim": HEAD, "num_experts": 8, "moe_topk": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 12},
    "ministral": {"head_dim": HEAD},
    "nemotron": {"num_key_value_heads": KEY_HEADS},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": (32, 64)},
    "xmod": {"default_language": "en_XX"},
}

# What does not build this way in transformers 5.27, with the reason.
LEFT_OUT = {
    "has sizes of its own that are not shrunk here": "blt dots3_note dots3_note_text",
    "needs timm for its vision tower; gemma3n_text is its decoder": "gemma3n",
    "runs only beside another model": "gemma4_assistant gemma4_unified_assistant musicgen musicgen_melody",
    "its stock configuration is incomplete": "cohere_compass_text qwen4_exp qwen4_exp_text",
    "shares weights or keys between more layers than are kept": "kolibri1_1 zamba",
}


def names():
    left_out = {name for group in LEFT_OUT.values() for name in group.split()}
    return sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - left_out)


def held_out(name):
    """A fixed fifth of the models, to be scored only when the work on the others is done."""
    return int(hashlib.sha256(name.encode()).hexdigest(), 16) % 5 == 0


def build(name, **options):
    """The model in eval mode. `options` go to `from_config`, as in attn_implementation="eager"."""
    stock = hf.AutoConfig.for_model(name)
    config = shrunk(stock, OVERRIDES.get(name, {}))
    with torch.device("meta"):
        size = hf.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{name} still has {size:,} parameters: one of its sizes is missing from MEANINGS")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options).eval()


def attention_only(model):
    """Whether attention is all that mixes positions: no layer is recurrent, convolutional or linear attention."""
    ran = []  # only what text goes through counts, as a vision tower has convolutions too
    with register_module_forward_pre_hook(lambda module, _: ran.append(module)), torch.no_grad():
        model(input_ids=torch.tensor([[5, 6, 7]]))
    convolves = any(isinstance(child, torch.nn.Conv1d) for module in ran for child in module.children())
    recurs = any(word in type(module).__name__ for module in ran for word in ("LSTM", "Rwkv", "Lightning", "Delta"))
    return not (convolves or recurs)


def shrunk(stock, overrides):
    fields = {field.name for field in dataclasses.fields(stock) if field.init}
    stored = vars(stock)
    values = {field: stored.get(stock.attribute_map.get(field, field), stored.get(field)) for field in fields}
    values = {field: value for field, value in values.items() if value is not None}
    values |= fewer_layers(values)
    tiny = {field: shrunk_value(field, value) for field, value in values.items()}
    if values.get("kv_lora_rank"):  # latent attention has a key for each head, and works out its own head size
        tiny |= {"num_key_value_heads": HEADS}
        tiny = {field: value for field, value in tiny.items() if field not in ("head_dim", "qk_head_dim")}
    if "is_decoder" in fields:
        tiny["is_decoder"] = True
    return type(stock)(**tiny | overrides)


def shrunk_value(field, value):
    if isinstance(value, hf.PreTrainedConfig):
        return shrunk(value, {})
    if isinstance(value, list):
        return [shrunk_value(field, entry) for entry in value]
    if type(value) is not int or value <= 1:  # none and one are designs: no experts, one key head
        return value
    if field.endswith(("_token_id", "_token_index")) and value >= WORDS:
        return WORDS - 1
    return SIZES.get(field, value)


def fewer_layers(values):
    """Keep the first layer of each kind, as told by the lists that have an entry for each layer."""
    depths = [field for field in DEPTHS.split() if values.get(field)]
    if not depths:
        return {}
    depth = values[depths[0]]
    lists = {field: value for field, value in values.items() if isinstance(value, list) and len(value) == depth}
    kinds = [repr([value[layer] for value in lists.values()]) for layer in range(depth)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:MOST_LAYERS]
    if len(kept) == 1:
        kept = [0, depth - 1]
    shorter = {field: [value[layer] for layer in kept] for field, value in lists.items()}
    return shorter | dict.fromkeys(depths, len(kept))

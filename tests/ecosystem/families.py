"""Tiny models of other families from transformers, timm and diffusers, each with one valid call."""

import contextlib
import functools
import importlib
import inspect
import sys
from unittest import mock

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from . import census

SIDE = 32
IMAGES = {"image_size": SIDE, "patch_size": 8}
STAGES = {"image_size": SIDE, "patch_size": 2, "embed_dim": 24, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
SOUNDS = {"conv_dim": (16,) * 3, "conv_stride": (5, 4, 2), "conv_kernel": (10, 4, 2), "num_feat_extract_layers": 3}

SMALL = {"img_size": SIDE, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3}
WINDOWS = {"img_size": SIDE, "patch_size": 2, "embed_dim": 24, "depths": (2, 2), "num_heads": (2, 4), "window_size": 4}
TIMM = {
    **dict.fromkeys(
        [
            "vit_tiny_patch16_224",
            "vit_small_patch14_dinov2",
            "vit_small_patch14_reg4_dinov2",
            "vit_base_patch16_siglip_224",
            "vit_base_patch16_clip_224",
            "vit_base_patch16_rpn_224",
            "vit_medium_patch16_gap_256",
            "vit_base_patch16_18x2_224",
            "vit_base_patch16_xp_224",
            "vit_relpos_small_patch16_224",
            "vit_srelpos_small_patch16_224",
            "flexivit_small",
            "deit_tiny_distilled_patch16_224",
            "deit3_small_patch16_224",
            "beit_base_patch16_224",
            "beitv2_base_patch16_224",
            "eva_giant_patch14_224",
            "eva02_tiny_patch14_224",
            "eva02_base_patch14_224",
            "vit_small_patch16_dinov3",
            "vit_small_patch16_rope_224",
            "vit_small_patch16_rope_mixed_224",
            "vit_pe_core_base_patch16_224",
            "aimv2_large_patch14_224",
            "cait_xxs24_224",
            "convit_tiny",
            "xcit_nano_12_p8_224",
            "vit_wee_patch16_reg1_gap_256",
        ],
        SMALL,
    ),
    **dict.fromkeys(["swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256", "swinv2_cr_tiny_224"], WINDOWS),
    "pit_ti_224": {
        "img_size": SIDE,
        "patch_size": 8,
        "stride": 4,
        "base_dims": [8, 8],
        "depth": [1, 1],
        "heads": [2, 4],
    },
    "pvt_v2_b0": {
        "depths": (1, 1),
        "embed_dims": (16, 32),
        "num_heads": (1, 2),
        "sr_ratios": (2, 1),
        "mlp_ratios": (2, 2),
    },
}

LATENT = {"num_attention_heads": 3, "attention_head_dim": 16, "in_channels": 4, "num_layers": 2}
PATCHED = LATENT | {"sample_size": 8, "patch_size": 2}
IMAGE, VIDEO, TEXT = (4, 8, 8), (4, 2, 8, 8), (7, 20)
DIFFUSERS = {  # the arguments of the constructor, and the shape of each float input of one row
    "DiTTransformer2DModel": (PATCHED, {"hidden_states": IMAGE}),
    "PixArtTransformer2DModel": (
        PATCHED | {"cross_attention_dim": 48, "caption_channels": 20, "use_additional_conditions": False},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT},
    ),
    "SD3Transformer2DModel": (
        PATCHED | {"joint_attention_dim": 20, "caption_projection_dim": 48, "pooled_projection_dim": 10},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT, "pooled_projections": (10,)},
    ),
    "SanaTransformer2DModel": (
        PATCHED
        | {
            "num_cross_attention_heads": 3,
            "cross_attention_head_dim": 16,
            "cross_attention_dim": 48,
            "caption_channels": 20,
        },
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT},
    ),
    "LatteTransformer3DModel": (
        PATCHED
        | {
            "cross_attention_dim": 48,
            "caption_channels": 20,
            "norm_type": "ada_norm_single",
            "video_length": 2,
            "out_channels": 4,
        },
        {"hidden_states": VIDEO, "encoder_hidden_states": TEXT},
    ),
    "WanTransformer3DModel": (
        LATENT | {"attention_head_dim": 12, "out_channels": 4, "text_dim": 20, "freq_dim": 16, "ffn_dim": 40},
        {"hidden_states": VIDEO, "encoder_hidden_states": TEXT},
    ),
    "Transformer2DModel": (
        LATENT | {"norm_num_groups": 2, "cross_attention_dim": 20},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT},
    ),
    "AuraFlowTransformer2DModel": (
        {"sample_size": 8, "num_mmdit_layers": 1, "num_single_dit_layers": 1, "attention_head_dim": 16}
        | {"num_attention_heads": 3, "joint_attention_dim": 20, "caption_projection_dim": 48, "pos_embed_max_size": 16},
        {"hidden_states": IMAGE, "encoder_hidden_states": TEXT},
    ),
    "CogVideoXTransformer3DModel": (
        LATENT
        | {
            "out_channels": 4,
            "time_embed_dim": 10,
            "text_embed_dim": 20,
            "sample_width": 8,
            "sample_height": 8,
            "sample_frames": 5,
            "max_text_seq_length": 7,
        },
        {"hidden_states": (2, 4, 8, 8), "encoder_hidden_states": TEXT},
    ),
}


def names():
    others = sorted({*MODEL_MAPPING_NAMES} - {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES})
    return [
        *(f"hf/{each}" for each in others),
        *(f"timm/{each}" for each in TIMM),
        *(f"diffusers/{each}" for each in DIFFUSERS),
    ]


def build(name):
    """The model and its example, which is None for one of token ids. None if it does not build and run at this size."""
    library, _, own = name.partition("/")
    with contextlib.suppress(Exception), torch.random.fork_rng():
        torch.manual_seed(0)
        model, inputs = {"hf": of_transformers, "timm": of_timm, "diffusers": of_diffusers}[library](own)
        with torch.no_grad():
            model.eval()(**inputs)
        return model, ((), inputs) if any(each.is_floating_point() for each in inputs.values()) else None
    return None


def of_transformers(name):
    config = smaller(hf.AutoConfig.for_model(name))
    with torch.device("meta"):
        if hf.AutoModel.from_config(config).num_parameters() > census.MOST_PARAMETERS:
            raise ValueError("one of its sizes was not shrunk")
    model = hf.AutoModel.from_config(config, dtype=torch.float32)
    ids = torch.arange(5, 19).view(2, 7)
    known = {"input_ids": ids, "pixel_values": torch.randn(2, 3, SIDE, SIDE), "input_values": torch.randn(2, 500)}
    known |= {"decoder_input_ids": ids[:, :5]} if config.is_encoder_decoder else {}
    return model, {name: known[name] for name in inspect.signature(model.forward).parameters if name in known}


def smaller(stock):
    stored = vars(stock)
    if any("backbone" in field and value for field, value in stored.items()):
        raise ValueError("it would fetch or build a backbone")
    sizes = (
        (STAGES if "depths" in stored and "window_size" in stored else IMAGES)
        | SOUNDS
        | {"use_relative_position_bias": True, "attention_window": 8}
    )
    overrides = {field: size for field, size in sizes.items() if field in stored}
    overrides |= {field: smaller(value) for field, value in stored.items() if isinstance(value, hf.PreTrainedConfig)}
    overrides |= dict.fromkeys(
        {"out_features", "out_indices", "stage_names"} & {*inspect.signature(type(stock)).parameters}
    )
    return census.shrunk(stock, overrides | {"is_decoder": False} if "is_decoder" in stored else overrides)


@functools.cache
def timm():
    """Its Transformers need nothing of torchvision, whose wheel does not load beside the CPU build of torch."""
    parts = (
        "",
        ".ops",
        ".ops.misc",
        ".transforms",
        ".transforms.functional",
        ".datasets",
        ".models",
        ".models.feature_extraction",
    )
    stubs = {f"torchvision{part}": mock.MagicMock(FrozenBatchNorm2d=type("Frozen", (), {})) for part in parts}
    sys.modules.update(stubs)
    try:
        return importlib.import_module("timm")
    finally:
        for name in stubs:
            del sys.modules[name]


def of_timm(name):
    return timm().create_model(name, num_classes=10, **TIMM[name]), {"x": torch.randn(2, 3, SIDE, SIDE)}


def of_diffusers(name):
    import diffusers

    arguments, shapes = DIFFUSERS[name]
    inputs = {each: torch.randn(2, *shape) for each, shape in shapes.items()}
    inputs |= {} if name == "Transformer2DModel" else {"timestep": torch.tensor([700, 30])}
    inputs |= {} if "encoder_hidden_states" in shapes else {"class_labels": torch.tensor([1, 4])}
    return getattr(diffusers, name)(**arguments), inputs

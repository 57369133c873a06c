"""Hugging Face transformers: correct code of many hands, on which check() must raise no alarm."""

import pytest
import torch
import transformers as hf

from transformer_spec import check

SEQ2SEQ = {
    "vocab_size": 50,
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "max_position_embeddings": 40,
    "pad_token_id": 1,
    "decoder_start_token_id": 2,
}
STACK = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
MODELS = {
    "bart": lambda **more: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ, **more)),
    "marian": lambda **more: hf.MarianMTModel(hf.MarianConfig(**SEQ2SEQ, **more)),
    "bert": lambda **more: hf.BertModel(hf.BertConfig(**STACK, **more)),
    "bert-mlm": lambda **more: hf.BertForMaskedLM(hf.BertConfig(**STACK, **more)),
    "gpt2": lambda **more: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=4, **more)),
    "llama": lambda **more: hf.LlamaForCausalLM(hf.LlamaConfig(**STACK, num_key_value_heads=2, **more)),
}
TRANSLATOR_PARTS = {
    "": "model",
    "model.encoder.layers.0": "encoder_layer",
    "model.decoder.layers.0": "decoder_layer",
    "model.encoder.layers.0.self_attn": "attention",
    "model.decoder.layers.0.encoder_attn": "attention",
}
PARTS = {
    "bart": TRANSLATOR_PARTS,
    "marian": TRANSLATOR_PARTS,
    "bert": {
        "": "model",
        "encoder": "encoder",
        "encoder.layer.0": "encoder_layer",
        "encoder.layer.0.attention": "attention",
    },
    "bert-mlm": {"": "model"},
    "gpt2": {"": "model", "transformer.h.0": "encoder_layer", "transformer.h.0.attn": "attention"},
}


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("name, path", [(name, path) for name, parts in PARTS.items() for path in parts])
def test_correct_modules_are_accepted(name, path, implementation):
    report = check(MODELS[name](attn_implementation=implementation).get_submodule(path))
    report.assert_conforms()
    assert report.kind == PARTS[name][path]
    passed = {outcome.id for outcome in report.clauses if outcome.status == "passed"}
    assert {"torch.same-gradients", "mask.padding-is-invisible"} <= passed


@pytest.mark.parametrize("path", ["", "model", "model.layers.0", "model.layers.0.self_attn", "model.layers.0.mlp"])
def test_llama_and_its_parts_are_variants(path):
    assert check(MODELS["llama"]().get_submodule(path)).verdict == "variant"


def test_llama_is_recognised_by_what_it_does():
    card = {"2 layers", "RMSNorm, pre", "4 heads of 8 share 2 keys", "rotary in halves, base 10,000", "SwiGLU"}
    assert card <= {*check(MODELS["llama"]()).reading}


def test_a_fault_in_a_library_model_is_still_found():
    report = check(MODELS["gpt2"](scale_attn_weights=False, attn_implementation="eager"))
    assert [finding.id for finding in report.findings if finding.severity == "fault"] == ["attention.scale"]


def test_t5_deviates_only_by_its_missing_scale():
    model = hf.T5Model(hf.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=4))
    assert check(model, allow=["attention.scale"]).verdict == "variant"


def test_pretrained_distilgpt2_is_accepted():
    check(hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")).assert_conforms()


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_moe", "mixtral"])
def test_a_folder_with_only_the_configuration_of_a_large_model(name, tmp_path):
    config = hf.AutoConfig.for_model(name)
    with torch.device("meta"):
        config.architectures = [type(hf.AutoModelForCausalLM.from_config(config)).__name__]
    config.save_pretrained(tmp_path)
    report = check(tmp_path)
    assert report.verdict == "variant" and "a narrow copy" in str(report), report

"""With a released model's weights, `impl.modern` gives the logits and the text that transformers gives."""

import pytest
import torch
import transformers as hf

from transformer_spec.core.compare import assert_same
from transformer_spec.impl import modern

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RENAMED = {
    "model.": "",
    "embed_tokens": "embedding",
    "lm_head": "head",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "feed_forward_norm",
    "self_attn": "attention",
    "mlp": "feed_forward",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "o_proj": "out",
    "_proj": "",
}
QUESTIONS = "What is the capital of France?", "Name three colours of the rainbow, and say which comes first."


def renamed(name):
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


@pytest.fixture(scope="module")
def theirs():
    return hf.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, use_safetensors=True)


@pytest.fixture(scope="module")
def ours(theirs):
    config = modern.Config(
        vocab_size=theirs.config.vocab_size,
        width=theirs.config.hidden_size,
        depth=theirs.config.num_hidden_layers,
        heads=theirs.config.num_attention_heads,
        key_heads=theirs.config.num_key_value_heads,
        head_width=theirs.config.head_dim,
        hidden=theirs.config.intermediate_size,
        rotary_base=theirs.config.rope_parameters["rope_theta"],
        norm_eps=theirs.config.rms_norm_eps,
        tied=theirs.config.tie_word_embeddings,
    )
    model = modern.Decoder(config)
    model.load_state_dict({renamed(name): weight for name, weight in theirs.state_dict().items()})
    return model


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(NAME, padding_side="left")


@pytest.fixture(scope="module")
def prompts(tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


@torch.no_grad()
def test_the_logits_are_those_of_transformers(ours, theirs, prompts):
    words = prompts["attention_mask"].bool()
    assert not words.all()
    assert_same(ours(prompts["input_ids"], ~words).logits[words], theirs(**prompts).logits[words], tolerance=1e-4)


def test_the_greedy_text_is_that_of_transformers(ours, theirs, tokenizer, prompts):
    padded = prompts["attention_mask"] == 0
    ids = ours.generate(prompts["input_ids"], 20, eos_id=tokenizer.eos_token_id, key_padding_mask=padded)
    assert ids.equal(theirs.generate(**prompts, max_new_tokens=20, do_sample=False))
    assert "The capital of France is Paris." in tokenizer.decode(ids[0])

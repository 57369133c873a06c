"""The caches, generation loops and losses of transformers. Each alarm is confirmed here without the harness."""

import pytest
import torch
import transformers as hf
from ecosystem import census
from usage.catalogue import examined, passed

from transformer_spec import check
from transformer_spec.calling.channel import ATTEND, Channel
from transformer_spec.calling.convention import Convention
from transformer_spec.calling.search import signature_of
from transformer_spec.core.compare import difference
from transformer_spec.core.weights import randomise
from transformer_spec.judging.clauses import usage_clauses

IDS = torch.tensor([[21, 20, 28, 12, 9, 33], [7, 8, 15, 40, 41, 5]])
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def first_logits(model, ids, **options):
    options |= {"do_sample": False, "forced_eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, max_new_tokens=1, pad_token_id=0, **options).logits[0]


def padding_shows(model):
    mask = (torch.arange(6) >= 2).long().expand_as(IDS)
    return first_logits(model, IDS * mask, attention_mask=mask), first_logits(model, IDS[:, 2:])


def cached_padding_shows(model):
    mask = (torch.arange(6) >= 2).long().expand_as(IDS)
    cache = model(IDS[:, :5], attention_mask=mask[:, :5], use_cache=True).cache
    step = model(IDS[:, 5:], attention_mask=mask, cache=cache, use_cache=True)
    return step.logits[:, 0], model(IDS, attention_mask=mask).logits[:, 5]


def later_word_shows(model):
    batch = torch.arange(3, 38).view(5, 7)
    return [model(ids).logits[:, :3] for ids in (batch, batch.index_fill(1, torch.arange(3, 7), 70))]


def loop_differs(model):
    return first_logits(model, IDS), model(IDS).logits[:, -1]


def chunk_differs(model):
    cache = model(IDS[:, :3], use_cache=True).cache
    return model(IDS[:, 3:], cache=cache, use_cache=True).logits, model(IDS).logits[:, 3:]


def step_differs(model):
    state = model(IDS[:, :3], use_cache=True).state
    return model(IDS[:, 3:4], state=state, use_cache=True).logits[:, 0], model(IDS).logits[:, 3]


def beams_differ(model):
    options = {"max_new_tokens": 6, "num_beams": 3, "output_scores": True, "return_dict_in_generate": True}
    runs = (model.generate(IDS, use_cache=each, eos_token_id=None, **options) for each in (True, False))
    return [run.sequences_scores for run in runs]


SOUND = ["bloom", "falcon", "gpt2", "gpt_neox", "llama", "mistral", "mixtral", "opt", "qwen3"]
FAULTY = {  # one model of each family, with the cause and a witness
    "git": ("generation.padding-seen", cached_padding_shows),
    "prophetnet": ("call.sees-the-future", later_word_shows),
    "reformer": ("generation.padding-seen", padding_shows),
    "xlstm": ("generation.padding-seen", padding_shows),
    "roberta": ("cache.position-offset", loop_differs),
    "mamba": ("cache.differs", chunk_differs),
    "jamba": ("cache.differs", chunk_differs),
    "minimax": ("generation.beam-search", beams_differ),
    "recurrent_gemma": ("generation.beam-search", beams_differ),
    "rwkv": ("cache.differs", step_differs),
}


def convention_of(model, hints):
    parameters = signature_of(model)
    masks = {name: Channel("self", "b k", ATTEND, padding=True) for name in parameters if name == "attention_mask"}
    return Convention(model, parameters, {"input_ids": "x"} | masks, {"x": model.config.vocab_size}, ("x",))


def examined_model(model):
    return examined(model, convention_of)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_has_every_rule_tried_and_raises_no_alarm(name):
    usage, evidence = examined_model(census.build(name, experts_implementation="eager"))
    assert not evidence.findings
    assert usage_clauses().keys() - passed(usage) <= {
        "generation.crop-keeps-the-newest",
        "sampling.min-p-keeps-the-likely",
        "loss.mask-hides-labels",
    }


@pytest.mark.parametrize("name", FAULTY)
def test_an_alarm_is_true(name):
    (cause, witness), model = FAULTY[name], census.build(name)
    assert cause in [finding.id for finding in check(model).findings]
    randomise(model.parameters(), 1)
    with torch.no_grad():
        assert difference(*witness(model)) > 1e-2


@pytest.mark.parametrize("name", ["bart", "whisper"])
def test_the_decoder_of_a_source_is_not_passed_on_padded_prompts(name):
    model = census.build(name)
    assert any(phrase.startswith("not exercised: generation from padded") for phrase in check(model).reading)
    randomise(model.parameters(), 1)
    with torch.no_grad():
        assert difference(*padding_shows(model)) > 1e-2


def test_a_sliding_cache_is_tried_past_its_window():
    usage, evidence = examined_model(
        hf.MistralForCausalLM(hf.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=6))
    )
    assert not evidence.findings and "cache.past-a-window" in passed(usage)


def test_a_rescaling_that_follows_the_length_is_no_fault():
    rotary = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    config = hf.LlamaConfig(**SIZES, max_position_embeddings=16, rope_parameters=rotary)
    usage, evidence = examined_model(hf.LlamaForCausalLM(config))
    assert not evidence.findings and "depends on the length" in usage.outcomes["cache.past-a-window"][1]

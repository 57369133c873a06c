"""Ports of released models get their weights in one call, and then give the originals' outputs."""

import pytest
import torch
import transformers as hf
from ecosystem import ports

from transformer_spec import transfer
from transformer_spec.core.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:(Not carried|Resized)")
IDS = torch.randint(1000, 20000, (2, 40), generator=torch.Generator().manual_seed(0))


def ported(auto, name, port):
    original = auto.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    result = transfer(original, port.eval())
    print(result)
    assert "By name" not in dict(result.rows)
    return original, port


def test_distilgpt2():
    original, port = ported(hf.AutoModelForCausalLM, "distilbert/distilgpt2", ports.Gpt())
    assert_same(port(IDS), original(IDS).logits, 1e-4)


def test_smollm2():
    original, port = ported(hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", ports.Llama())
    assert_same(port(IDS), original(IDS).logits, 1e-4)


def test_bert():
    original, port = ported(hf.AutoModelForMaskedLM, "google-bert/bert-base-uncased", ports.Bert())
    assert_same(port(IDS.T).transpose(0, 1), original.bert(IDS).last_hidden_state, 1e-4)


def test_t5():
    original, port = ported(hf.AutoModelForSeq2SeqLM, "google-t5/t5-small", ports.T5())
    assert_same(port(IDS, IDS[:, :30]), original(IDS, decoder_input_ids=IDS[:, :30]).logits, 1e-4)


def test_vit():
    original, port = ported(hf.AutoModelForImageClassification, "google/vit-base-patch16-224", ports.Vit())
    images = torch.randn(2, 3, 224, 224)
    assert_same(port(images), original(images).logits, 1e-4)


def test_whisper():
    original, port = ported(hf.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", ports.Whisper())
    mel = torch.randn(2, 80, 3000)
    assert_same(port(mel, IDS), original(mel, decoder_input_ids=IDS).logits, 1e-4)

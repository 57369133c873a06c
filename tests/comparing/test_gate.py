"""`verify` fails on whatever `check` newly finds, and keeps faith with baselines of format 1."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from data import layouts, modules
from data.decoders import original, port
from data.modules import Causal, Filled, Fused, Layer, Llama, Peeking, Port
from torch import nn

from transformer_spec import record, verify

pytestmark = pytest.mark.filterwarnings("ignore:(Convention|By name|Warning)")
# Each was recorded from the module of that name by the release that wrote format 1. Never record them again.
FORMAT_1 = Path(__file__).parents[1] / "data" / "format-1-more"
FORMAT_2 = FORMAT_1.with_name("format-2-more")  # likewise, from `layouts`


def change(before, after, folder, **hints):
    record(before, folder)
    with pytest.raises(AssertionError) as caught:
        verify(after, folder, **hints)
    return " ".join(str(caught.value).split())


@pytest.mark.parametrize("name", ["Rotary", "LlamaLayer", "NormOnOutputs", "Rms", "Filled"])
def test_unchanged_code_verifies_against_format_1(name):
    result = verify(getattr(modules, name)(), FORMAT_1 / name)
    assert "Warning" not in dict(result.rows)
    assert "format 1 holds no long call" in str(result)


@pytest.mark.parametrize("name", ["Fused", "Branches", "Waveform"])
def test_unchanged_code_verifies_though_format_2_misread_it(name):
    assert verify(getattr(layouts, name)(), FORMAT_2 / name)


def test_statistics_that_format_2_let_drift_are_no_change():
    with pytest.raises(ValueError, match="Record it again"):
        verify(layouts.BatchNormed(), FORMAT_2 / "BatchNormed")
    with pytest.raises(AssertionError, match="differs"):
        verify(layouts.BatchNormed(times=2), FORMAT_2 / "BatchNormed")


def test_a_fault_that_format_1_could_not_show_is_a_warning():
    with pytest.warns(UserWarning, match="cannot tell whether this is new. mask.causal-missing"):
        verify(Peeking(), FORMAT_1 / "Peeking")


def test_a_fault_that_format_1_would_have_shown_is_a_change():
    with pytest.raises(AssertionError, match="mask.weak-fill"):
        verify(Filled(-100), FORMAT_1 / "Filled")


def test_a_new_fault_is_a_change_unless_it_is_allowed(tmp_path):
    class Squeezing(Fused):
        def forward(self, x, mask=None):
            return super().forward(x, mask).squeeze(1)

    assert "call.length-of-one" in change(Fused(), Squeezing(), tmp_path)
    assert verify(Squeezing(), tmp_path, allow="call.length-of-one")


def test_training_mode_is_recorded(tmp_path):
    assert "With training mode, the output differs" in change(Causal(), Peeking(), tmp_path)


def test_a_long_input_is_recorded(tmp_path):
    message = change(original(), original(windows=(0, 100)), tmp_path)
    assert "With the longest row" in message and "a window of 100; the baseline has no window" in message


def test_a_clamp_that_no_call_reaches_is_a_change(tmp_path):
    assert "ReLU clamped at 6; the baseline has ReLU" in change(Layer(), Layer(F.relu6), tmp_path)


def test_lost_tying_is_named(tmp_path):
    assert "tying is lost: `head.weight` and `words.weight`" in change(original(head="tied"), port(), tmp_path)


def test_a_llama_may_be_fused_renamed_and_compiled(tmp_path):
    record(Llama(), tmp_path)
    message = str(verify(torch.compile(Port()), tmp_path))
    assert message.startswith("Port behaves as recorded")
    assert "Carry checkpoints over with `transfer`" in " ".join(message.split())


def test_an_eps_that_follows_the_dtype_may_be_written_out(tmp_path):
    record(modules.Rms(), tmp_path)
    assert verify(Layer(norm=lambda width: nn.RMSNorm(width, torch.finfo(torch.float32).eps)), tmp_path)


class Trained(nn.Module):
    def __init__(self, smoothing=0.0, pick=torch.argmax):
        super().__init__()
        self.decoder, self.smoothing, self.pick = original(depth=1), smoothing, pick

    def forward(self, ids, labels=None):
        logits = self.decoder(ids)
        if labels is None:
            return logits
        return logits, F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=self.smoothing)

    def generate(self, ids, max_new_tokens):
        for _ in range(max_new_tokens):
            ids = torch.cat([ids, self.pick(self(ids)[:, -1], -1)[:, None]], 1)
        return ids


def test_the_loss_and_the_generation_loop_are_gated(tmp_path):
    assert "Its loss gives other results" in change(Trained(), Trained(smoothing=0.1), tmp_path)
    with pytest.raises(AssertionError, match="generation loop 1 now fails"):
        verify(Trained(pick=torch.argmin), tmp_path)
    assert "It no longer has the loss" in str(verify(original(depth=1), tmp_path))

"""`record` and `verify`: what counts as the same, and what is said about a change."""

import pytest
import torch
from data.modules import After, Before, Deaf, Fused, Rippled, Unmasked
from torch import nn

from catalogue import FAULTS, REWRITES
from tools.baselines import Baselines
from transformer_spec import record, runner, verify
from transformer_spec.comparing.sketch import sketch

pytestmark = pytest.mark.filterwarnings("ignore:(Convention|By name)")

# One fault of every kind of module and of every way to be seen. `tools/baselines.py` runs them all.
SAMPLE = {
    "scale-by-model-width": ["First in: attention", "attention.scale"],
    "softmax-overflows": ["With large inputs, the output is finite in other places"],
    "self-attention-shortcut-misordered": ["With self-attention with no mask"],
    "keys-reshaped-with-query-length": ["it raises RuntimeError"],
    "weights-detached": ["not the gradient of attention.k.weight", "gradient.detached"],
    "dropout-not-rescaled": ["dropout.rescaling"],
    "mask-added-as-zero-one": ["`attn_mask` still accepts a boolean mask"],
    "positions-by-batch-row": ["First in: positions", "positions.by-batch-row"],
    "padding-not-passed": ["no longer obeys the padding mask", "mask.ignored"],
    "causal-cross-attention": ["First in: decoder.0.cross, at `multihead_attn`"],
    "last-layer-skipped": ["parameters.unused"],
    "source-padding-reaches-cross-attention": ["With source padding for the encoder alone"],
    "target-without-positions": ["First in: the embeddings and positions", "positions.missing"],
}
BY_NAME = {entry.name: entry for entry in FAULTS}


def said(message):
    return " ".join(str(message).split())


def failure(module, folder, error=AssertionError, **hints):
    with pytest.raises(error) as caught:
        verify(module, folder, **hints)
    return said(caught.value)


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    return Baselines(tmp_path_factory.mktemp("impl"))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The folder of a baseline of `build()`, which is recorded once."""
    root = tmp_path_factory.mktemp("modules")

    def folder(build):
        if not (root / build.__name__).exists():
            record(build(), root / build.__name__)
        return root / build.__name__

    return folder


def packed():
    return nn.MultiheadAttention(8, 2, 0.25)


@pytest.mark.parametrize("entry", REWRITES, ids=repr)
def test_a_correct_rewrite_verifies_against_impl(baselines, entry):
    result = baselines.verify(entry)
    assert not result.changed, result
    assert "Convention" not in str(result)


@pytest.mark.parametrize("name", SAMPLE)
def test_a_fault_fails_against_impl(baselines, name):
    result = baselines.verify(BY_NAME[name])
    assert result.changed
    assert all(phrase in said(result) for phrase in SAMPLE[name]), result


def test_a_module_that_deviates_is_held_to_what_it_did(tmp_path):
    faulty = BY_NAME["softmax-overflows"]
    assert "As it is: softmax.overflows" in said(record(faulty.module(), tmp_path))
    assert not verify(faulty.module(), tmp_path).changed
    assert "No longer: softmax.overflows" in failure(REWRITES[0].module(), tmp_path)


def test_a_whole_model_survives_new_names_packing_layout_and_masks(recorded):
    with pytest.warns(UserWarning, match="The layout was sequence first. It is now batch first.") as caught:
        result = verify(After(), recorded(Before))
    assert "(True = blocked, [batch, key]). It is now `attention_mask`, argument 2 (True = attend" in said(result)
    assert caught[-1].filename == __file__


def test_a_small_change_is_traced_to_its_stage_and_option(recorded):
    message = failure(After(eps=1e-6), recorded(Before))
    assert (
        "First in: encoder.0.self_norm, at `blocks.0.ln_1` Cause: It has eps 1e-06; the baseline has eps 1e-05."
        in message
    )
    assert f"verified with {torch.__version__}" in message


def test_a_change_after_the_layers_is_put_down_to_the_head(recorded):
    assert "First in: the head" in failure(After(), recorded(Before), call=lambda m, x, mask=None: 2 * m(x, mask))


def test_dropout_that_a_kernel_no_longer_gets_is_a_change(recorded):
    assert "dropout takes 0 entries" in failure(nn.MultiheadAttention(8, 2), recorded(packed))


def test_a_weight_that_is_frozen_now_is_a_change(recorded):
    module = Fused()
    module.out.bias.requires_grad_(False)
    assert "Frozen before or now, but not both: out.bias" in failure(module, recorded(Fused))


def test_a_backward_pass_that_breaks_is_a_change(recorded):
    def call(module, x, mask=None):
        return module(x, mask).detach()

    assert "the backward pass no longer runs" in failure(Fused(), recorded(Fused), call=call)


def test_self_attention_may_become_torchs_attention(recorded):
    assert "memory input was none. It is now `key`" in said(verify(nn.MultiheadAttention(8, 2), recorded(Fused)))


def test_inputs_that_were_removed_are_a_convention_and_ignored_ones_a_change(tmp_path):
    record(nn.MultiheadAttention(8, 2), tmp_path, call=lambda m, x, context: m(x, context, context))
    assert "calls that it no longer takes" in said(verify(Unmasked(), tmp_path))
    assert "no longer reads the memory input" in failure(Unmasked(), tmp_path, call=lambda m, x, context=None: m(x))


def test_lengths_may_replace_a_mask(recorded):
    def call(module, x, lengths=None):
        return module(x, None if lengths is None else torch.arange(x.size(1)) < lengths.view(len(x), 1))

    message = said(verify(Fused(), recorded(Fused), call=call))
    assert "(lengths)" in message
    assert "no longer takes: the padding mask with gaps" in message


def test_parameters_that_changed_meaning_are_reported(recorded):
    class Reordered(Fused):
        def split(self, x):
            return super().split(x).flip(0)

    assert "Carry checkpoints over with `transfer`" in said(verify(Reordered(), recorded(Fused)))


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (Fused(12), "its input has width 12, expected width 8"),
        (Fused(bias=False), "It lacks a counterpart of qkv.bias"),
        (nn.Sequential(Rippled()), "Weights were matched by name, as Sequential shows no roles"),
        (nn.Module(), "No way to call Module was found"),
    ],
)
def test_a_module_that_does_not_fit_is_no_verdict(recorded, module, reason):
    assert reason in failure(module, recorded(Fused), ValueError)


def test_other_sizes_do_not_fit(recorded):
    module = After()
    module.head = nn.Linear(16, 21)
    assert "has shape [21, 16], expected [20, 16]. In head.weight" in failure(module, recorded(Before), ValueError)


def test_an_unknown_design_falls_back_to_names_and_says_so(tmp_path):
    class Turned(Rippled):
        def forward(self, x, padding=None):
            return super().forward(x.transpose(0, 1), None if padding is None else ~padding).transpose(0, 1)

    class Slower(Rippled):
        speed = 0.5

    with pytest.warns(UserWarning, match="must keep their names"):
        record(Rippled(), tmp_path)
    message = said(verify(Turned(), tmp_path))
    assert "It is now sequence first" in message
    assert "Weights were matched by name" in message
    assert "With no mask, the output differs" in failure(Slower(), tmp_path)
    assert "no longer obeys the padding mask" in failure(type("Both", (Deaf, Rippled), {})(), tmp_path)


class Pooling(nn.Module):
    """No Transformer, so only its outputs can show what its mask means."""

    def __init__(self):
        super().__init__()
        self.words, self.mix = nn.Embedding(9, 8), nn.Linear(8, 8)

    def forward(self, ids, mask=None):
        seen = torch.ones(len(ids), ids.size(1), ids.size(1)) * (ids != 1)[:, None]
        return self.mix((seen if mask is None else seen * mask)[..., None].mul(self.words(ids)[:, None]).sum(2))


def test_the_masks_of_an_unread_design_are_found_from_its_outputs(tmp_path):
    def blocking(module, ids, hidden=None):
        return module(ids, None if hidden is None else ~hidden)

    record(Pooling(), tmp_path)
    assert "self-attention mask was `mask`" in said(verify(Pooling(), tmp_path, call=blocking))
    assert "no longer obeys" in failure(Pooling(), tmp_path, call=lambda module, ids: module(ids))


def test_an_id_that_is_special_without_saying_so_is_recorded(tmp_path):
    record(Pooling(), tmp_path, call=lambda module, ids: module(ids))
    message = failure(Pooling(), tmp_path, call=lambda module, ids: module(ids.masked_fill(ids == 1, 0)))
    assert "With special ids" in message


def test_what_could_not_be_recorded_is_listed(tmp_path):
    class Noisy(Deaf):
        def forward(self, x, mask=None):
            assert len(x) > 1
            return (super().forward(x) + torch.rand(8)).detach()

    module = Noisy()
    module.out.bias.requires_grad_(False)
    messages = said(record(module, tmp_path)), said(verify(module, tmp_path))
    for gap in "one long row, which raises", "`mask`, which acted as no mask", "no backward pass", "random in eval":
        assert all(gap in message for message in messages)


def test_nothing_is_recorded_of_a_module_that_is_too_large_or_gives_nan(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no finite output|could not be read"):
        record(lambda x: x * torch.nan, tmp_path)
    monkeypatch.setattr(runner, "PARAMETER_LIMIT", 100)
    with pytest.raises(ValueError, match="288 parameters, and the limit is 100"):
        record(Fused(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_module_comes_back_as_it_was(tmp_path):
    module = Fused().bfloat16()
    before, random = {name: each.clone() for name, each in module.state_dict().items()}, torch.get_rng_state()
    record(module, tmp_path)
    verify(module, tmp_path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training and all(each.grad is None for each in module.parameters())
    assert torch.equal(torch.get_rng_state(), random)


def test_a_sketch_is_small_and_moves_with_every_entry():
    entries = torch.eye(35, dtype=torch.float64).view(35, 5, 7)
    sketches = torch.stack([sketch(entry) for entry in entries])
    assert sketches.shape == (35, 12)
    assert (sketches.abs().amax(1) >= 0.5).all()

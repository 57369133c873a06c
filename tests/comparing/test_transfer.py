"""`transfer` carries the real weights, and only once the outputs agree."""

import pytest
import torch
from data.decoders import original, port
from data.modules import After, Before, Deaf, Fused, Rippled
from modern import SOUND
from torch import nn

from catalogue import REWRITES
from transformer_spec import compare, impl, transfer


def trained(module):
    """Unlike new ones, its norms and biases all differ."""
    generator = torch.Generator().manual_seed(5)
    for parameter in module.parameters():
        parameter.data += torch.randn(parameter.shape, generator=generator) / 10
    return module.eval()


def state(module):
    return {name: each.clone() for name, each in module.state_dict().items()}


def assert_holds(module, expected):
    torch.testing.assert_close(module.state_dict(), expected, rtol=0, atol=0)


def test_a_whole_model_gives_the_same_logits_afterwards():
    old, new = trained(Before()), After()
    before, parameters = state(old), list(new.parameters())
    assert "It is now batch first" in str(transfer(old, new))
    assert_holds(old, before)
    assert new.training and all(a is b for a, b in zip(parameters, new.parameters(), strict=True))
    ids = torch.arange(18).view(2, 9)
    torch.testing.assert_close(new.eval()(ids), old(ids.T).transpose(0, 1))


def test_a_round_trip_through_torch_nn_changes_no_bit():
    old, again = trained(impl.TransformerEncoderLayer(8, 2, 12)), impl.TransformerEncoderLayer(8, 2, 12)
    theirs = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    transfer(old, theirs)
    assert torch.equal(theirs.self_attn.in_proj_weight[8:16], old.self_attn.k_in_proj.weight)
    transfer(theirs, again)
    assert_holds(again, state(old))


def test_scattered_weights_arrive_in_the_new_modules_dtype():
    old = trained(nn.MultiheadAttention(12, 2))
    new = next(entry for entry in REWRITES if entry.name == "fused-per-head").module().bfloat16()
    transfer(old, new)
    expected = old.in_proj_weight.view(3, 2, 6, 12).transpose(0, 1).flatten(0, 2).bfloat16()
    torch.testing.assert_close(new.qkv.weight, expected, rtol=0, atol=0)


def test_what_only_the_old_module_takes_is_listed_and_no_obstacle():
    old, new = trained(nn.MultiheadAttention(8, 2)), Fused()
    assert "Not checked" in str(transfer(old, new))
    assert torch.equal(new.qkv.weight, old.in_proj_weight)


def test_weights_without_roles_go_by_name():
    old, new = trained(Rippled()), Rippled()
    assert "By name" in str(transfer(old, new))
    assert_holds(new, state(old))


def test_unused_weights_go_by_name_or_are_reported():
    old, new = Fused(), Fused()
    old.pooler, new.pooler, old.spare = nn.Linear(8, 3), nn.Linear(8, 3), nn.Parameter(torch.ones(2))
    with pytest.warns(UserWarning, match="spare of the old module"):
        transfer(old, new)
    assert_holds(new.pooler, state(old.pooler))


def huge():
    module = Fused()
    module.out.bias.data.fill_(1e6)
    return module


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (Fused(), Fused(heads=4), "4 heads; the original has 2 heads"),
        (Fused(), Deaf(), "mask.ignored"),
        (Fused(), Fused(bias=False), "It lacks a counterpart of qkv.bias"),
        (huge(), Fused().half(), "too large for the dtype"),
        (nn.LazyLinear(8), Fused(), "lazy or meta parameters"),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_new_module_untouched(old, new, reason):
    before = state(new)
    with pytest.raises(ValueError, match=reason):
        transfer(old, new)
    assert_holds(new, before)


def test_separate_weights_cannot_go_into_a_tied_pair():
    new = After()
    new.head.weight = new.wte.weight
    with pytest.raises(ValueError, match="now shared: embedding.weight"):
        transfer(Before(), new)


def test_only_modules_hold_weights():
    with pytest.raises(TypeError, match="expected a torch.nn.Module"):
        transfer(Fused().state_dict(), Fused())


IDS = torch.arange(24).view(2, 12)


@pytest.mark.filterwarnings("ignore:(Not carried|Resized)")
@pytest.mark.parametrize(
    ("theirs", "ours", "said"),
    [
        ({"qk_norm": "before", "bias": True}, {"qk_norm": "before", "bias": True}, "qkv.bias (rearranged)"),
        ({"one_plus": True}, {}, "norm.weight -> norm.weight (plus 1)"),
        ({"head": "tied"}, {}, "`head.weight` got a copy of `words.weight`"),
        ({"context": 64}, {"context": 20}, "`places.weight` has only the first 20 of the 64 rows"),
    ],
)
def test_todays_designs_cross_between_styles_and_sizes(theirs, ours, said):
    old, new = original(**theirs), port(**ours)
    assert said in " ".join(str(transfer(old, new)).split())
    torch.testing.assert_close(new(IDS)[..., :29], old(IDS)[..., :29], rtol=1e-4, atol=1e-4)


def with_words(count, bias=True, lowered=0.0):
    model = trained(After())
    width = model.wte.embedding_dim
    model.wte, model.head = nn.Embedding(count, width), nn.Linear(width, count, bias)
    model.head.weight.data *= 1 + lowered
    if bias:
        model.head.bias.data -= lowered
    return model


@pytest.mark.filterwarnings("ignore:Resized")
@pytest.mark.parametrize("bias", [True, False])
def test_further_words_are_never_predicted(bias):
    old, new = with_words(29, bias, lowered=50), with_words(32, bias)
    transfer(old, new)
    torch.testing.assert_close(new(IDS).softmax(-1)[..., :29], old(IDS).softmax(-1), rtol=1e-3, atol=1e-4)
    assert compare(old, new, loaded=True)
    back = with_words(29, bias)
    transfer(new, back)
    assert_holds(back, state(old))


@pytest.mark.filterwarnings("ignore:Resized")
def test_further_rows_of_zeros_that_would_win_are_a_difference():
    old, new = with_words(29, lowered=50), with_words(32)
    transfer(old, new)
    new.head.bias.data[29:] = 1000
    assert [each.topic for each in compare(old, new, loaded=True).differences] == ["further words"]


@pytest.mark.parametrize(
    ("theirs", "ours", "said"),
    [(29, 32, r"Give it 29 words"), (32, 29, "may be in use"), (400, 392, "400")],
)
def test_a_vocabulary_that_would_change_the_predictions_is_refused(theirs, ours, said):
    new = with_words(ours, bias=False)
    before = state(new)
    with pytest.raises(ValueError, match=said.replace(" ", r"\s+")):
        transfer(with_words(theirs, bias=False), new)
    assert_holds(new, before)


class Classifier(nn.Module):
    def __init__(self, name="norm"):
        super().__init__()
        self.name, self.attention = name, Fused()
        self.add_module(name, nn.BatchNorm1d(8))
        self.register_buffer("features", torch.randn(8, 8))

    def forward(self, x):
        return self.get_submodule(self.name)(self.attention(x).mT).mT @ self.features


def test_buffers_cross_and_are_named():
    old, new, x = Classifier(), Classifier(), torch.randn(4, 6, 8)
    old(x + 3)
    assert "buffers" in [each.topic for each in compare(old, new, loaded=True).differences]
    assert "norm.running_mean" in str(transfer(old, new))
    assert_holds(new, state(old))


def test_running_statistics_are_no_difference_in_function_and_tables_are():
    old, new = Classifier(), Classifier()
    old(torch.randn(4, 6, 8) + 3)
    assert not compare(old, new)
    new.features.copy_(old.features)
    assert compare(old, new)


def test_a_source_without_a_head_leaves_the_head_alone():
    old, new = original(head=""), port()
    head = new.head.weight.clone()
    with pytest.warns(UserWarning, match="head.weight of the new module"):
        transfer(old, new)
    torch.testing.assert_close(new(IDS), old(IDS) @ head.T, rtol=1e-4, atol=1e-4)


def test_a_routers_bias_is_carried_though_it_is_a_buffer():
    entry = next(each for each in SOUND if each.name == "selection-bias")
    old, new = entry.module(), trained(entry.module())
    for buffer in old.buffers():
        buffer.copy_(buffer.flip(0) + 0.1)
    transfer(old, new)
    assert_holds(new, state(old))


def test_a_module_that_was_built_under_inference_mode_gets_its_weights():
    old = trained(Fused())
    with torch.inference_mode():
        new = Fused()
    transfer(torch.compile(old), new)
    assert_holds(new, state(old))


def test_a_write_that_does_nothing_is_noticed(monkeypatch):
    old, new, copy = Fused(), Fused(), torch.Tensor.copy_
    lost = new.out.weight.data_ptr()
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, value: to if to.data_ptr() == lost else copy(to, value))
    with pytest.raises(RuntimeError, match="`out.weight` on cpu does not hold what was written"):
        transfer(old, new)

"""`transfer` carries the real weights, and only once the outputs agree."""

import pytest
import torch
from data.modules import After, Before, Deaf, Fused, Rotary
from torch import nn

from catalogue import REWRITES
from transformer_spec import impl, transfer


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
    old, new = trained(Rotary()), Rotary()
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
        (Fused(), Fused(heads=4), "was 2 heads; is 4 heads"),
        (Fused(), Deaf(), "mask.ignored"),
        (Fused(), Fused(bias=False), "it lacks attention.q.bias"),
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
    with pytest.raises(ValueError, match="now shared: input.embedding"):
        transfer(Before(), new)


def test_only_modules_hold_weights():
    with pytest.raises(TypeError, match="expected a torch.nn.Module"):
        transfer(Fused().state_dict(), Fused())

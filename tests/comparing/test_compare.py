"""`compare` names each mistake in a port's code, and raises no alarm over its style."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from data.decoders import original, port
from data.modules import Fused, Rippled
from torch import nn

from transformer_spec import compare
from transformer_spec.comparing import pair
from transformer_spec.comparing.page import page

GELU, TANH_GELU = {"activation": F.gelu}, {"activation": partial(F.gelu, approximate="tanh")}
LEARNED = {"context": 40}
# By name: the original's settings, the port's, the topic and what is said.
MISTAKES = {
    "rotary base": ({}, {"base": 10_000}, "rotary", "base 10,000 on 4 features; the original has rotary base 500,000"),
    "whole head turned": ({"turned": 2}, {}, "rotary", "on 4 features; the original has rotary frequency 1 on 2"),
    "keys not turned": ({}, {"turns_keys": False}, "rotary.queries-and-keys-differ", "Only the queries are turned"),
    "eps": ({}, {"eps": 1e-5}, "eps", "eps 1e-05; the original has eps 1e-06"),
    "LayerNorm": ({}, {"centred": True}, "norm", "LayerNorm; the original has RMSNorm"),
    "scale added": ({"scale": 1}, {}, "scale", "the original has scores times 1"),
    "scale by width": ({}, {"scale": 0.25}, "scale", "scores times 0.25; the original has the usual scale"),
    "cap left out": ({"cap": 50}, {}, "cap on the scores", "the original has scores capped at 50"),
    "not causal": ({}, {"causal": False}, "causal mask", "no causal mask"),
    "peeks in training": ({}, {"peeks": True}, "training", "in training mode only"),
    "window left out": ({"windows": (0, 100)}, {}, "window", "no window; the original has a window of 100"),
    "window off by one": ({"windows": (8, 8)}, {"windows": (9, 9)}, "window", "of 9; the original has a window of 8"),
    "qk norm too late": ({"qk_norm": "before"}, {"qk_norm": "after"}, "order", "after the rotation; the original"),
    "bias left out": ({"bias": True}, {}, "missing weights", "layers.0.attention.q.bias"),
    "exact GELU": (TANH_GELU, GELU, "activation", "GEGLU; the original has gated tanh GELU"),
    "post-norm": ({}, {"wiring": "post"}, "encoder norms", "its norms after the residual sums"),
    "not parallel": ({"wiring": "parallel"}, {}, "parallel block", "the original has a feed-forward that reads"),
    "a layer short": ({}, {"depth": 1}, "encoder layers", "1 layer; the original has 2 layers"),
    "words unscaled": ({"word_scale": 4}, {}, "word scale", "unscaled words; the original has words times 4"),
    "final norm": ({}, {"final_norm": False}, "encoder norm after the last layer", "no norm after the last layer"),
    "logit cap": ({"logit_cap": 30}, {}, "logit cap", "the original has logits capped at 30"),
    "head tied": ({}, {"head": "tied"}, "shared weights", "Weights that were separate are now shared"),
    "first position": (LEARNED | {"first_position": 2}, LEARNED, "first position", "start at row 2"),
    "dropout in eval": ({}, {"dropout": 0.1}, "dropout.in-eval", "dropout.in-eval"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_the_code_is_named_first(name):
    theirs, ours, topic, words = MISTAKES[name]
    result = compare(original(**theirs), port(**ours))
    assert result.verdict == "differs" and not result
    assert result.differences[0].topic == topic, result
    assert words in result.differences[0].summary


def test_another_style_is_the_same_function_and_both_come_back_as_they_were():
    modules = original(qk_norm="before", bias=True), port(qk_norm="before", bias=True).bfloat16()
    before = [{name: each.clone() for name, each in module.state_dict().items()} for module in modules]
    result = compare(*modules)
    assert result and not result.differences, result
    assert "Rotary pairing: interleaved, where it was in halves." in str(result)
    assert "of up to 521 positions" in str(result)
    torch.testing.assert_close([module.state_dict() for module in modules], before, rtol=0, atol=0)


def test_a_way_of_storing_differs_only_where_a_plain_load_would_succeed():
    renamed = compare(original(one_plus=True), port())
    assert renamed and "Gain: g, where it was 1 + g" in str(renamed)
    (difference,) = compare(original(one_plus=True), original()).differences
    assert difference.topic == "gain" and "`load_state_dict` takes" in difference.summary and difference.line


def test_key_groups_that_are_tiled_under_the_same_names_differ():
    theirs, ours = (Grouped(tiled) for tiled in (False, True))
    assert compare(theirs, ours).verdict == "differs"
    assert compare(theirs, nn.Sequential(ours))


class Grouped(nn.Module):
    def __init__(self, tiled):
        super().__init__()
        self.tiled, self.q, self.kv, self.out = tiled, nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 24)

    def forward(self, x):
        q, kv = (each(x).unflatten(-1, (4, 6)).transpose(1, 2) for each in (self.q, self.kv))
        k, v = (each.repeat(1, 2, 1, 1) if self.tiled else each.repeat_interleave(2, 1) for each in kv.chunk(2, 1))
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_a_parallel_block_is_the_same_function_in_two_lines():
    result = compare(original(wiring="parallel"), port(wiring="parallel in two lines"))
    assert result and "A plain copy of the weights would be wrong" in str(result), result


def test_every_difference_is_listed_at_its_own_line_and_stays_in_its_own_step():
    result = compare(original(windows=(0, 3)), port(base=10_000, **GELU))
    found = {each.topic: each for each in result.differences}
    assert found.keys() == {"rotary", "window", "activation"}
    assert found["window"].names == ["layers.1.attention"]
    with open(found["activation"].file) as file:
        assert "config.activation(gate)" in file.readlines()[found["activation"].line - 1]
    assert all((step["error"] > 1e-4) == (step["step"] in ("self", "ff")) for step in result.steps)
    assert page(result).count('class="named"') == 4


def test_a_large_module_is_read_on_a_long_input_once_that_differs(monkeypatch):
    monkeypatch.setattr(pair, "SMALL", 0)
    assert [each.topic for each in compare(original(windows=(100, 0)), port()).differences] == ["window"]


def test_an_unknown_design_goes_by_name_or_cannot_be_told():
    class Slower(Rippled):
        speed = 0.5

    assert "matched by name" in str(same := compare(Rippled(), Rippled())) and same
    assert compare(Rippled(), Slower()).verdict == "differs"
    assert "follows no known formula" in compare(Fused(), Rippled()).differences[0].summary
    renamed = compare(Rippled(), nn.Sequential(Slower()))
    assert renamed.verdict == "unchecked" and not renamed


def test_a_module_equals_itself():
    module = Fused()
    assert compare(module, module, loaded=True)


def test_what_is_too_large_or_cannot_be_called_is_unchecked(monkeypatch):
    assert "No way to call Module" in str(compare(Fused(), nn.Module()))
    monkeypatch.setattr(pair, "LIMIT", 100)
    result = compare(Fused(), Fused())
    assert result.verdict == "unchecked"
    assert "288 parameters, and the limit is 100" in str(result)


def test_a_page_keeps_names_as_text():
    hostile = type("<script>", (Fused,), {})
    assert "<script>" not in page(compare(Fused(), hostile()))

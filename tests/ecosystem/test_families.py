"""Models of other families get the verdict that docs/models.md gives them, with one valid call as their only hint."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ecosystem import families

from transformer_spec import check
from transformer_spec.core.weights import randomise

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (hf|timm|diffusers) \| (.*?) \| (.*?) ?\|$", PAGE, re.MULTILINE)
IDS = torch.arange(5, 19).view(2, 7)
CAUSE = re.compile(r"`([\w-]+\.[\w-]+)`")
FAULTS = {f"{library}/{name}": {*CAUSE.findall(why)} for library, names, why in ROWS for name in names.split(", ")}


@pytest.mark.parametrize("name", FAULTS)
def test_a_model_gets_its_published_verdict(name):
    model, example = families.build(name)
    report = check(model, example=example)
    assert {each.id for each in report.findings if each.severity == "fault"} == FAULTS[name]
    assert bool(report) == (not FAULTS[name]), report


def scores_are_unscaled(model, inputs):
    attention = next(each for each in model.modules() if hasattr(each, "relative_attention_bias"))
    attention.relative_attention_bias.weight.zero_()
    seen = []
    attention.register_forward_hook(lambda module, args, result: seen.append((args[0], result[0])))
    model(input_ids=IDS, decoder_input_ids=IDS)
    x, actual = seen[0]
    q, k, v = (
        each(x).unflatten(-1, (attention.n_heads, -1)).transpose(1, 2)
        for each in (attention.q, attention.k, attention.v)
    )
    unscaled, scaled = (
        attention.o(F.scaled_dot_product_attention(q, k, v, scale=each).transpose(1, 2).flatten(2))
        for each in (1.0, None)
    )
    return torch.allclose(actual, unscaled, atol=1e-5) and not torch.allclose(actual, scaled, atol=1e-2)


def a_cached_step_sees_padding(model, inputs):
    def step(pad):
        ids, mask = F.pad(IDS, (1, 0), value=pad), F.pad(torch.ones_like(IDS), (1, 0))
        first = model(IDS, decoder_input_ids=ids[:, :-1], decoder_attention_mask=mask[:, :-1], use_cache=True)
        cache = {name: each for name, each in first.items() if name in ("cache", "past_key_values")}
        return model(IDS, decoder_input_ids=ids[:, -1:], decoder_attention_mask=mask, **cache)[0]

    return not torch.allclose(step(3), step(4), atol=1e-3)


def the_gradient_is_not_the_slope(model, inputs):
    x, direction, upstream = torch.randn(3, 2, 7, model.config.hidden_size, dtype=torch.float64)

    def loss(x):
        return (model.double()(inputs_embeds=x)[0] * upstream).sum()

    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(loss(x.requires_grad_()), x)
    return not torch.isclose((gradient * direction).sum(), slope, rtol=1e-2)


def attention_passes_only_through_the_feed_forward(model, inputs):
    block = model.single_transformer_blocks[0]
    block.ff.out_projection.weight.zero_()
    x = torch.randn(2, 5, model.inner_dim)
    return torch.equal(block(x, x[:, 0]), x)


def padded_samples_count(model, inputs):
    sound = inputs["input_values"]
    mask = (torch.arange(sound.size(1)) < sound.size(1) // 2).long().expand_as(sound)
    louder = torch.cat([sound[:, :-100], 5 * sound[:, -100:]], 1)
    return not torch.allclose(*(model(each, attention_mask=mask)[0][:, 0] for each in (sound, louder)), atol=1e-3)


WITNESSES = {
    "attention.scale": scores_are_unscaled,
    "cache.padding-forgotten": a_cached_step_sees_padding,
    "gradient.wrong-backward": the_gradient_is_not_the_slope,
    "wiring.residual-stale": attention_passes_only_through_the_feed_forward,
    "mask.given-padding-seen": padded_samples_count,
}


@pytest.mark.parametrize("name, cause", [(name, cause) for name, causes in FAULTS.items() for cause in causes])
def test_plain_torch_confirms_an_alarm(name, cause):
    model, example = families.build(name)
    randomise(model.parameters(), 1)
    with torch.no_grad():
        assert WITNESSES[cause](model, example and example[1])

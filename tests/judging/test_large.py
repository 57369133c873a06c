"""A model past the limit is judged by a narrow copy with one layer of each kind."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

from transformer_spec import check
from transformer_spec.impl import modern


@dataclass
class Config:
    vocab_size: int = 128_000
    width: int = 8192
    heads: int = 64
    key_heads: int = 8
    head_width: int = 128
    hidden: int = 28_672
    depth: int = 80


class Blind(nn.Module):
    def forward(self, x, *_):
        return x.flip(1)


def on_meta(kind=modern.Decoder, **changes):
    with torch.device("meta"):
        return kind(modern.Config(**vars(Config(**changes))))


class EveryFifth(modern.Decoder):
    def __init__(self, config):
        super().__init__(config)
        for layer in self.layers[4::5]:
            layer.attention_norm = nn.Sequential(layer.attention_norm, Blind())


def test_a_model_of_70_billion_parameters_on_the_meta_device():
    report = check(on_meta())
    assert report.verdict == "variant" and "a narrow copy of its 70," in str(report) and "depth=2" in str(report)


def test_a_kind_of_layer_that_comes_late_is_kept():
    report = check(on_meta(EveryFifth))
    assert report.verdict == "deviates" and "depth=5" in str(report)


@pytest.mark.parametrize(
    "change", [lambda layer: setattr(layer, "feed_forward", Blind()), lambda layer: setattr(layer, "forward", print)]
)
def test_one_that_was_changed_after_it_was_built_is_not_judged_by_a_copy(change):
    change((model := on_meta()).layers[50])
    report = check(model)
    assert report.verdict == "unchecked" and "the limit is" in str(report)

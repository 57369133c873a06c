"""A module that raises by its own mistake deviates. One that was called wrongly, or refuses on purpose, does not."""

import math

import pytest
import torch
from plain import Attention, E, Layer, Model
from torch import nn

from transformer_spec import check


class AlwaysRaises(Layer):
    def forward(self, x):
        return helper_that_was_never_written(super().forward(x))  # noqa: F821


class TransposeForgotten(Attention):
    """Runs only where the length equals the head width."""

    def scores(self, q, k):
        return q @ k / E**0.5


class RootOfTensor(Attention):
    def scores(self, q, k):
        return q @ k.mT / math.sqrt(torch.tensor(float(E)))


class BrokenMaskBranch(Attention):
    def forward(self, x, mask=None):
        y = super().forward(x)
        return y if mask is None else y.mask_fill(mask, 0)


class MisspeltLayer(Layer):
    def forward(self, x):
        return self.atention(x)


class PartWithoutForward(Layer):
    def forward(self, x):
        return torch.nn.Module()(super().forward(x))


class MaskOfBytes(Attention):
    def blocked(self, gap):
        return (gap < 0).byte()


class NeedsSetUp(Layer):
    def build_table(self, size):
        self.table = torch.zeros(size)

    def forward(self, x):
        return super().forward(x + self.table)


class RefusesOneWord(Layer):
    def forward(self, x):
        assert x.size(1) > 1, "two words at least"
        return super().forward(x)


@pytest.mark.parametrize(
    "make, error, code",
    [
        (AlwaysRaises, "NameError", "helper_that_was_never_written"),
        (lambda: Model(AlwaysRaises), "NameError", "helper_that_was_never_written"),
        (lambda: Layer(TransposeForgotten()), "RuntimeError", "q @ k"),
        (BrokenMaskBranch, "AttributeError", "mask_fill"),
        (MisspeltLayer, "AttributeError", "atention"),
        (PartWithoutForward, "NotImplementedError", "nn.Module()"),
        (MaskOfBytes, "boolean masks", "masked_fill"),
    ],
)
def test_an_own_mistake_deviates_at_its_line(make, error, code):
    (finding,) = (each for each in check(make()).to_dict()["findings"] if each["severity"] == "fault")
    assert finding["id"] == "call.raises" and error in finding["summary"]
    assert code in finding["places"][0]["code"]


@pytest.mark.parametrize(
    "make, verdict", [(NeedsSetUp, "unchecked"), (RefusesOneWord, "conforms"), (RootOfTensor, "conforms")]
)
def test_no_other_error_is_blamed_on_the_module(make, verdict):
    assert check(make()).verdict == verdict


class Guided(nn.Module):
    """It takes `guidance` only if it was built for that, and it cannot do without `steps`."""

    def __init__(self):
        super().__init__()
        self.embed = lambda x: x
        self.first, self.layer = nn.Linear(6, 8), nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)

    def forward(self, x, guidance=None, steps=None):
        x = self.embed(x) if guidance is None else self.embed(x, guidance)
        return self.layer(self.first(x)) * steps["scale"]


@pytest.mark.parametrize("example", [None, ((torch.zeros(2, 5, 6),), {"steps": {"scale": torch.ones(2, 1, 1)}})])
def test_an_optional_input_that_was_made_up_carries_no_blame(example):
    assert check(Guided(), example=example).verdict != "deviates"

"""`record` stores the user's own call, and `verify` and `compare` replay it."""

from types import SimpleNamespace

import plain
import pytest
import torch
from families.models import Denoiser
from torch import nn

from transformer_spec import compare, record, transfer, verify

pytestmark = pytest.mark.filterwarnings("ignore:(By name|Convention)")


class Table(nn.Module):
    """It takes a dictionary, which no call of ours would pass."""

    def __init__(self, factor=1):
        super().__init__()
        self.factor, self.kinds, self.layer = factor, nn.Embedding(5, plain.D), plain.Layer()

    def forward(self, batch, mode="off"):
        numbers = batch["numbers"][..., None] * (self.factor if getattr(mode, "name", mode) == "on" else 1)
        return {"output": self.layer(self.kinds(batch["kinds"]) + numbers)}


def example(rows=2, mode="on"):
    return ({"kinds": torch.randint(5, (rows, 6)), "numbers": torch.randn(rows, 6)},), {"mode": mode}


def test_a_stored_example_needs_no_hint_to_be_verified(tmp_path):
    assert "the values of your example" in str(record(Table(), tmp_path, example=example()))
    assert "2 calls with the example" in str(verify(Table(), tmp_path))
    with pytest.raises(AssertionError, match="With the example, the output differs"):
        verify(Table(1.001), tmp_path)


def test_a_new_example_only_says_how_to_pass_the_stored_values(tmp_path):
    record(Table(), tmp_path, example=example())
    assert verify(Table(), tmp_path, example=example())
    with pytest.raises(ValueError, match="does not fit"):
        verify(Table(), tmp_path, example=example(rows=3))


def test_an_example_that_only_a_pickle_could_hold_is_refused(tmp_path):
    with pytest.raises(ValueError, match="only tensors, numbers and texts"):
        record(Table(), tmp_path, example=example(mode=SimpleNamespace(name="on")))
    assert not [*tmp_path.iterdir()]


def test_an_example_that_raises_is_named(tmp_path):
    with pytest.raises(ValueError, match="no valid call: KeyError"):
        record(Table(), tmp_path, example=(({},), {}))


def test_compare_and_transfer_make_the_same_call_on_both():
    hints, old, new = {"example": Denoiser.example()}, Denoiser(), Denoiser()
    assert compare(old, Denoiser("text mask unused"), original_hints=hints).verdict == "differs"
    assert transfer(old, new, old_hints=hints, new_hints={"example": Denoiser.example()})
    torch.testing.assert_close(new(*hints["example"][0]), old(*hints["example"][0]))


class Picky(plain.Model):
    """It is wrong on one sentence, which only the example holds."""

    def forward(self, ids):
        return super().forward(ids) * (1 + (ids == 5).all())


def test_the_example_is_replayed_beside_the_other_calls(tmp_path):
    record(plain.Model(), tmp_path, example=((torch.full((2, 4), 5),), {}))
    assert verify(plain.Model(), tmp_path)
    with pytest.raises(AssertionError, match="With the example"):
        verify(Picky(), tmp_path)

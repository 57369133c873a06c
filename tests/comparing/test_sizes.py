"""Long inputs, deep models and weights that stay in their files."""

import json
from pathlib import Path

import plain
import pytest
import safetensors.torch
import torch
from torch import nn

from transformer_spec import compare, record, transfer, verify
from transformer_spec.commands import gating
from transformer_spec.comparing import deferred, lengths, pair


class Windowed(plain.Attention):
    def __init__(self, window, reach):
        super().__init__()
        self.window, self.reach = window, str(reach)

    def blocked(self, gap):
        return (gap < 0) | (gap >= int(self.reach))


@pytest.fixture
def short_reach(monkeypatch):
    monkeypatch.setattr(lengths, "FARTHEST", 600)


def test_a_window_that_no_call_passes_is_unchecked_until_the_limit_is_raised(short_reach):
    right, wrong = Windowed(700, 700), Windowed(700, 701)
    result = compare(right, wrong)
    assert result.verdict == "unchecked" and "--longest 702" in " ".join(str(result).split())
    assert compare(right, wrong, longest=702).verdict == "differs"
    assert compare(right, right, longest=702).verdict == "same"
    assert "window = 700" in str(chosen := compare(right, wrong, longest=100)) and chosen.verdict == "same"


def test_a_baseline_that_stops_short_of_a_window_verifies_nothing(short_reach, tmp_path):
    record(Windowed(700, 700), tmp_path)
    with pytest.raises(ValueError, match="unchecked on long inputs"):
        verify(Windowed(700, 700), tmp_path)
    record(Windowed(700, 700), tmp_path, overwrite=True, longest=702)
    assert verify(Windowed(700, 700), tmp_path)


class Vit(nn.Module):
    def __init__(self, token_first):
        super().__init__()
        self.token_first, self.patches = token_first, nn.Conv2d(3, plain.D, 4, 4)
        self.token, self.places = nn.Parameter(torch.randn(plain.D)), nn.Parameter(torch.randn(17, plain.D))
        self.layer, self.head = plain.Layer(), nn.Linear(plain.D, 3)

    def forward(self, image):
        if self.token_first:
            token, patches = self.token.expand(len(image), 1, -1), self.patches(image)
        else:
            patches, token = self.patches(image), self.token.expand(len(image), 1, -1)
        return self.head(self.layer(torch.cat([token, patches.flatten(2).mT], 1) + self.places)[:, 0])


def test_a_class_token_is_told_from_the_bias_of_the_patches():
    old, new, images = Vit(False), Vit(True), torch.randn(2, 3, 16, 16)
    assert "By name" not in str(transfer(old, new))
    torch.testing.assert_close(new(images), old(images))


class Deep(plain.Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(plain.Layer(plain.Attention(causal=True)) for _ in range(6)))


@pytest.fixture
def large(monkeypatch):
    """As if six layers were too many to hold, and two were not."""
    for module, name, value in (gating, "LIMIT", 40_000), (pair, "SMALL", 0), (deferred, "LARGE", 1000):
        monkeypatch.setattr(module, name, value)


def test_a_wrong_weight_in_a_layer_that_was_not_read_is_found(large):
    old, new = Deep(), Deep()
    assert "2 of the 6" in str(transfer(old, new))
    assert all(torch.equal(*both) for both in zip(old.parameters(), new.parameters(), strict=True))
    new.layers[4].attention.o.weight.data = new.layers[4].attention.o.weight.data.T
    (wrong,) = compare(old, new, loaded=True).differences
    assert (wrong.topic, wrong.names) == ("transposed", ["layers.4.attention.o.weight"])


def test_a_large_port_is_written_in_shards_which_replace_the_last_ones(large, invoke):
    target, old = f"{__file__}:Deep()", Deep()
    safetensors.torch.save_model(old, "old.safetensors")
    command = "transfer", target, target, "--weights", "old.safetensors", "--out", "new.safetensors"
    assert [invoke(*command)[0], invoke(*command)[0], invoke(*command, "--overwrite")[0]] == [0, 2, 0]
    shards = {*json.loads(Path("new.safetensors.index.json").read_text())["weight_map"].values()}
    assert len(shards) > 2 and {each.name for each in Path().glob("new-*")} == shards
    written = {name: x for shard in shards for name, x in safetensors.torch.load_file(shard).items()}
    torch.testing.assert_close(written, dict(old.state_dict()), rtol=0, atol=0)
    files = "--weights", "old.safetensors", "--port-weights", "new.safetensors"
    assert invoke("compare", target, target, "--loaded", *files)[0] == 0


def test_a_disk_that_is_too_small_is_refused_at_the_start(invoke, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: type("Usage", (), {"free": 10}))
    code, output = invoke("transfer", f"{__file__}:Deep()", f"{__file__}:Deep()", "--out", "new.safetensors")
    assert code == 2 and "10 bytes free" in output and not [*Path().iterdir()]

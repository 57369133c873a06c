"""Of layers that repeat, `check` reads the first ones. Whatever makes a later one differ must still be found."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from transformer_spec import check

WIDTH, DEPTH, LATE = 16, 7, 5


class Layer(nn.Module):
    def __init__(self, index, slip):
        super().__init__()
        self.index, self.slip = index, slip
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 24), nn.Linear(24, WIDTH)

    def forward(self, x, causal):
        slip = self.slip if self.index == LATE else None
        causal &= not (slip == "in training" and self.training) and not (slip == "when long" and x.size(1) > 20)
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=1.0 if slip == "unscaled" else None)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


class Deep(nn.Module):
    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.n_layers = slip, DEPTH
        self.words, self.places = nn.Embedding(30, WIDTH), nn.Embedding(40, WIDTH)
        self.layers = nn.ModuleList(Layer(index, slip) for index in range(DEPTH))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 30)
        if slip == "shared":
            self.layers[LATE].up = self.layers[LATE + 1].up

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(ids.size(1)))
        for index in range(self.n_layers):
            slip = self.slip if index == LATE else None
            result = self.layers[index].forward(x.detach() if slip == "detached" else x, slip != "open")
            x = x if slip == "dropped" else result
        return self.head(self.norm(x))


def test_a_sound_stack_is_judged_by_its_first_layers_and_comes_back_whole():
    model = Deep()
    before = {name: (each, each.clone()) for name, each in model.named_parameters()}
    report = check(model)
    assert report.verdict == "conforms"
    assert "7 layers" in report.reading
    assert report.aspects[-1].details[0] == "2 of the 7 layers of layers"
    assert model.n_layers == DEPTH and [*dict(model.named_parameters())] == [*before]
    assert all(each is before[name][0] and each.equal(before[name][1]) for name, each in model.named_parameters())


@pytest.mark.parametrize(
    "slip, cause",
    [
        ("unscaled", "attention.scale"),
        ("open", "mask.causal-missing"),
        ("in training", "mask.causal-missing"),
        ("when long", "mask.causal-missing"),
        ("dropped", "wiring.result-unused"),
        ("detached", "gradient.detached"),
        ("shared", "parameters.shared"),
    ],
)
def test_a_slip_in_one_late_layer_is_found(slip, cause):
    assert cause in [each.id for each in check(Deep(slip)).findings if each.severity == "fault"]


def test_a_fault_of_every_layer_is_placed_in_each():
    model = Deep()
    for layer in model.layers:
        layer.slip, layer.index = "unscaled", LATE
    (fault,) = check(model).findings
    assert {place.path for place in fault.places} == {f"layers.{index}" for index in range(DEPTH)}

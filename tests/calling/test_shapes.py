"""Models that are not one call from token ids, and layers that are handed a table."""

from collections import OrderedDict

import pytest
import torch
from plain import VOCAB, Attention, D, E, Halves, Layer, Model
from torch import nn

from tools.pairs import faults_in
from transformer_spec import check


class Patches(nn.Module):
    def __init__(self, places=True):
        super().__init__()
        self.cut, self.first = nn.Conv2d(3, D, 4, 4), nn.Parameter(torch.randn(1, 1, D))
        self.places = nn.Parameter(torch.randn(1, 10, D)) if places else 0
        self.layers, self.head = nn.Sequential(Layer(), Layer()), nn.Linear(D, 7)

    def forward(self, images):
        x = torch.cat([self.first.expand(len(images), -1, -1), self.cut(images).flatten(2).mT], 1)
        return self.head(self.layers(x + self.places)[:, 0])


class FlattenedPatches(Patches):
    def __init__(self):
        super().__init__()
        self.cut = nn.Sequential(nn.Linear(48, D), nn.LayerNorm(D))

    def forward(self, images):
        patches = images.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        x = torch.cat([self.first.expand(len(images), -1, -1), self.cut(patches)], 1)
        return self.head(self.layers(x + self.places)[:, 0])


class Listener(Halves):
    def __init__(self):
        super().__init__()
        self.source, self.places = nn.Conv1d(6, D, 3, 2, 1), nn.Parameter(torch.randn(19, D))
        self.register_buffer("sparse", torch.eye(3).bool().to_sparse())

    def forward(self, sound, tokens):
        return self.project(self.decode(self.encoder(self.source(sound).mT + self.places), tokens))


class TakesAPair(Halves):
    def forward(self, batch):
        source, target = batch
        return self.project(self.decode(self.encode(source), target))


class ShiftsItsTarget(Halves):
    def forward(self, source, target):
        return self.project(self.decode(self.encode(source), target[:, :-1]))


class MaskedWords(Model):
    def __init__(self):
        super().__init__(Layer)
        self.head = nn.Sequential(OrderedDict(mlm=self.head))


class HandedItsTable(Attention):
    def __init__(self):
        super().__init__()
        self.head_dim = E

    def forward(self, x, freqs_cis):
        q, k, v = (self.heads(project(x)) for project in (self.q, self.k, self.v))
        q, k = (
            torch.view_as_real(torch.view_as_complex(t.unflatten(-1, (-1, 2))) * freqs_cis).flatten(3) for t in (q, k)
        )
        return self.mix(q, k, v)


class FrozenTable(HandedItsTable):
    def __init__(self, causal=False):
        super().__init__()
        self.causal = causal
        angles = torch.arange(64)[:, None] * 10_000 ** -(torch.arange(0, E, 2) / E)
        self.table = nn.Parameter(torch.stack([angles.cos(), angles.sin()], -1), requires_grad=False)

    def forward(self, x):
        return super().forward(x, torch.view_as_complex(self.table)[: x.size(1)])


class RotaryWithSegments(Model):
    def __init__(self):
        super().__init__(lambda: Layer(FrozenTable(causal=True)))
        self.words, self.segments = nn.Embedding(VOCAB, D), nn.Embedding(2, D)

    def body(self, ids):
        return self.norm(self.layers(self.words(ids) + self.segments(torch.zeros_like(ids))))


@pytest.mark.parametrize(
    "make, phrase",
    [
        (Halves, "1 decoder layer"),
        (TakesAPair, "1 decoder layer"),
        (ShiftsItsTarget, "1 decoder layer"),
        (MaskedWords, "2 encoder layers"),
        (Patches, "inputs of shape [batch, 3, 12, 12]"),
        (FlattenedPatches, "inputs of shape [batch, 3, 12, 12]"),
        (Listener, "inputs of shape [batch, 6, 38]"),
        (FrozenTable, "rotary interleaved, base 10,000"),
        (RotaryWithSegments, "2 layers"),
        (HandedItsTable, "rotary interleaved, base 10,000"),
    ],
)
def test_it_is_called_with_no_hint(make, phrase):
    report = check(make())
    assert report and phrase in report.reading, report


def test_patches_need_positions():
    assert faults_in(check(Patches(places=False), example=((torch.zeros(2, 3, 12, 12),), {}))) == {"positions.missing"}

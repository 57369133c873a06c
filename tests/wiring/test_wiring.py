"""Connections that are designs, and those that are too doubtful to be called wrong."""

import pytest
import torch
from plain import VOCAB, Attention, D, DecoderLayer, Layer, Model, Words
from torch import nn

from tools.pairs import faults_in
from transformer_spec import check


class NormsTheOutput(Layer):
    def forward(self, x):
        x = x + self.a(self.attention(x))
        return x + self.b(self.ff(x))


class PrefixToNextWord(nn.Module):
    """Encodes and decodes one prefix and predicts only the word after it, so no future exists."""

    def __init__(self):
        super().__init__()
        self.words, self.encoder, self.decoder, self.head = Words(), Layer(), DecoderLayer(), nn.Linear(D, VOCAB)

    def forward(self, ids):
        x = self.words(ids)
        return self.head(self.decoder(x, self.encoder(x))[:, -1])


class ShiftsItsInput(Layer):
    def forward(self, x):
        return super().forward(x + x.roll(1, -1))


class Recurrent(nn.Module):
    def __init__(self, bidirectional=False):
        super().__init__()
        self.lstm = nn.LSTM(D, D // (1 + bidirectional), batch_first=True, bidirectional=bidirectional)

    def forward(self, x):
        return x + self.lstm(x)[0]


class NormsItsWords(Words):
    def forward(self, ids):
        return nn.functional.layer_norm(self.words(ids), [D]) + self.places(torch.arange(ids.size(1)))


def hybrid(recurrent):
    layers = iter([recurrent, Layer(Attention(causal=True))])
    return Model(lambda: next(layers))


@pytest.mark.parametrize(
    "make, cause", [(NormsTheOutput, "wiring.norm-before-residual"), (PrefixToNextWord, "wiring.one-input")]
)
def test_a_design_is_a_variant(make, cause):
    report = check(make())
    assert report.verdict == "variant" and cause in {finding.id for finding in report.findings}


def test_positions_may_follow_a_norm():
    (model := Model()).words = NormsItsWords()
    assert "learned positions" in (report := check(model)).reading and report.verdict == "conforms"


def test_a_doubtful_wiring_is_unchecked():
    assert check(ShiftsItsInput()).verdict == "unchecked"


def test_unknown_layers_still_get_the_probes_of_behaviour():
    report = check(hybrid(Recurrent()))
    passed = {outcome.id for outcome in report.clauses if outcome.status == "passed"}
    assert report.verdict == "unchecked" and "model.predictions-ignore-later-words" in passed
    assert faults_in(check(hybrid(Recurrent(bidirectional=True)))) == {"call.sees-the-future"}


def test_the_norm_of_the_input_may_spare_the_first_layer_its_own():
    model = Model()
    model.words, model.layers[0].a = nn.Sequential(Words(), nn.LayerNorm(D)), nn.Identity()
    report = check(model)
    assert report.verdict == "variant" and "wiring.first-norm-spared" in {finding.id for finding in report.findings}


class ScalesItsValues(Attention):
    def mix(self, q, k, v):
        return super().mix(q, k, v * 0.7)


def test_a_multiplier_on_the_values_is_a_design():
    report = check(ScalesItsValues())
    assert report.verdict == "variant" and "values times 0.7" in report.reading

"""Layers of another layout than attention and then a feed-forward, each with weights of its own."""

import plain
import pytest
import torch
import torch.nn.functional as F
from plain import FF, D
from torch import nn

from transformer_spec import check


def faults(report):
    return [each.id for each in report.findings if each.severity == "fault"]


def assert_variant(report, design):
    assert report.verdict == "variant", report
    assert design in [each.id for each in report.findings], report


class Looping(nn.Module):
    def __init__(self, slip=None):
        super().__init__()
        self.slip = slip
        self.layers = nn.ModuleList([plain.Layer()] * 2 if slip == "list of one layer" else [plain.Layer()])
        if slip == "second layer idle":
            self.layers.append(plain.Layer())
        if slip == "queries are keys":
            self.layers[0].attention.k = self.layers[0].attention.q

    def forward(self, x):
        for step in range(2):
            x = self.layers[step if self.slip == "list of one layer" else 0](x)
        return x


def test_a_list_of_layers_may_run_again():
    assert_variant(check(Looping()), "wiring.layers-shared")


@pytest.mark.parametrize(
    "slip, cause",
    [
        ("list of one layer", "parameters.shared"),
        ("second layer idle", "parameters.unused"),
        ("queries are keys", "parameters.shared"),
    ],
)
def test_sharing_by_mistake_is_a_fault(slip, cause):
    assert faults(check(Looping(slip))) == [cause]


class Unscaled(plain.Attention):
    def scores(self, q, k):
        return q @ k.mT


class Branches(plain.Layer):
    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.twin = slip, plain.Layer(Unscaled() if slip == "unscaled" else None)

    def forward(self, x):
        attended = sum(each.attention(each.a(x)) for each in (self, self.twin))
        x = attended if self.slip == "no residual" else x + attended
        return x + sum(each.ff(each.b(x)) for each in (self, self.twin))


class Fused(plain.Attention):
    """One projection feeds attention and the feed-forward, and one takes the results of both."""

    def __init__(self, slip=None):
        nn.Module.__init__(self)
        self.slip, self.norm = slip, nn.LayerNorm(D)
        self.first, self.last = nn.Linear(D, 3 * D + FF), nn.Linear(D + FF, D)

    def forward(self, x):
        *qkv, hidden = self.first(self.norm(x)).split([D, D, D, FF], -1)
        heads = F.scaled_dot_product_attention(*map(self.heads, qkv), scale=1.0 if self.slip == "unscaled" else None)
        merged = heads.reshape(x.shape) if self.slip == "merged by a reshape" else heads.transpose(1, 2).flatten(2)
        return x + self.last(torch.cat([merged, F.gelu(hidden)], -1))


@pytest.mark.parametrize("kind, design", [(Branches, "wiring.branches"), (Fused, "wiring.parallel")])
def test_sublayers_may_stand_side_by_side(kind, design):
    assert_variant(check(nn.Sequential(kind(), kind())), design)


@pytest.mark.parametrize(
    "kind, slip, cause",
    [
        (Branches, "unscaled", "attention.scale"),
        (Branches, "no residual", "wiring.residual-missing"),
        (Fused, "unscaled", "attention.scale"),
        (Fused, "merged by a reshape", "attention.head-merge"),
    ],
)
def test_a_slip_in_one_branch_is_named(kind, slip, cause):
    assert faults(check(kind(slip))) == [cause]


class Conformer(nn.Module):
    """Half a feed-forward, attention, the convolution module, another half, and a norm."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.norms = slip, nn.ModuleList(nn.LayerNorm(D) for _ in range(5))
        self.early, self.late = (nn.Sequential(nn.Linear(D, FF), nn.SiLU(), nn.Linear(FF, D)) for _ in range(2))
        self.attention = nn.MultiheadAttention(D, plain.H, batch_first=True)
        self.first, self.last = nn.Conv1d(D, 2 * D, 1), nn.Conv1d(D, D, 1)
        self.depthwise = nn.Conv1d(D, D, 5, groups=D)
        self.inner = nn.LayerNorm(D) if slip == "layer norm" else nn.BatchNorm1d(D)

    def convolved(self, x, padding):
        x = F.glu(self.first(x.mT), 1)
        if padding is not None and self.slip != "padding convolved":
            x = x.masked_fill(padding[:, None], 0)
        x = self.depthwise(F.pad(x, (4, 0) if self.slip == "causal" else (2, 2)))
        x = self.inner(x.mT).mT if self.slip == "layer norm" else self.inner(x)
        x = self.last(F.silu(x))
        return x.reshape(len(x), -1, D) if self.slip == "a reshape for a transpose" else x.mT

    def forward(self, x, padding_mask=None):
        x = x * (1.5 if self.slip == "weighted sums" else 1) + self.early(self.norms[0](x)) / 2
        normed, is_causal = self.norms[1](x), self.slip in ("causal", "convolution sees the future")
        later = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1) if is_causal else None
        x = x + self.attention(normed, normed, normed, padding_mask, False, later)[0]
        convolved = self.convolved(self.norms[2](x), padding_mask)
        x = {"no residual": 0, "weighted sums": 2, "input added twice": 2}.get(self.slip, 1) * x + convolved
        return self.norms[4](x + self.late(self.norms[3](x)) / 2)


class Conformers(nn.Module):
    def __init__(self, slip):
        super().__init__()
        self.layers = nn.ModuleList(Conformer(slip) for _ in range(2))

    def forward(self, x, padding_mask=None):
        for layer in self.layers:
            x = layer(x, padding_mask)
        return x


@pytest.mark.parametrize("way", [None, "layer norm", "causal", "weighted sums"])
def test_a_conformer_is_a_variant(way):
    assert_variant(check(Conformers(way)), "wiring.convolution")


@pytest.mark.parametrize(
    "slip, cause",
    [
        ("padding convolved", "mask.padding-convolved"),
        ("input added twice", "wiring.residual-scaled"),
        ("convolution sees the future", "call.sees-the-future"),
        ("no residual", "wiring.residual-missing"),
    ],
)
def test_a_slip_of_the_convolution_module_is_named(slip, cause):
    assert faults(check(Conformers(slip))) == [cause]


def test_a_conformer_that_scrambles_its_positions_does_not_pass():
    assert not check(Conformers("a reshape for a transpose"))


class Cosine(plain.Attention):
    def __init__(self, is_sound):
        super().__init__()
        self.is_sound, self.temperatures = is_sound, nn.Parameter(torch.randn(plain.H, 1, 1))

    def scores(self, q, k):
        return F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT * self.temperatures.exp()

    def heads(self, x):
        return super().heads(x) if self.is_sound else x.view(len(x), plain.H, -1, plain.E)


def test_each_head_may_learn_its_temperature():
    assert_variant(check(plain.Layer(Cosine(is_sound=True))), "scores.temperatures")
    assert faults(check(plain.Layer(Cosine(is_sound=False)))) == ["attention.head-split"]


class Relative(plain.Attention):
    """Transformer-XL's scores, with vectors for the distances from length - 1 down to 1 - length."""

    def __init__(self, slip=None):
        super().__init__()
        self.slip, self.places = slip, nn.Linear(D, D, bias=False)
        self.content, self.position = (nn.Parameter(torch.randn(plain.H, 1, plain.E)) for _ in range(2))

    def scores(self, q, k):
        length = q.size(2)
        table = (torch.arange(length - 1.0, -length, -1)[:, None] * torch.linspace(0.01, 1, D)).sin()
        by_distance = (q + self.position) @ self.heads(self.places(table[None])).mT
        if self.slip != "not shifted":
            by_distance = F.pad(by_distance, (1, 0)).flatten(2)[..., length:].view_as(by_distance)
        scale = 1 if self.slip == "unscaled" else plain.E**-0.5
        return ((q + self.content) @ k.mT + by_distance[..., :length]) * scale


def test_queries_may_meet_a_vector_for_each_distance():
    assert_variant(check(plain.Layer(Relative())), "scores.relative")
    assert faults(check(plain.Layer(Relative("unscaled")))) == ["attention.scale"]
    assert not check(plain.Layer(Relative("not shifted")))


class Mutual(nn.Module):
    """As in LXMERT, each stream asks the other through one attention."""

    def __init__(self):
        super().__init__()
        self.cross, self.own, self.other = plain.Cross(), plain.Layer(), plain.Layer()

    def forward(self, x, memory):
        return self.own(x + self.cross(x, memory)), self.other(memory + self.cross(memory, x))


def test_one_attention_may_serve_two_streams_in_turn():
    example = (torch.randn(2, 5, D), torch.randn(2, 7, D)), {}
    assert check(Mutual(), example=example).verdict == "unchecked"

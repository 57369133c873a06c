"""Models that cannot be read in one piece are judged layer by layer."""

import plain
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from families.models import WIDTH, Attention, Classifier, Conformer, Denoiser, Detector, Stages, feed_forward
from transformer_spec import check


def checked(kind, slip):
    torch.manual_seed(0)
    return check(kind(slip), example=kind.example())


@pytest.mark.parametrize(
    "kind, way, design",
    [
        (Denoiser, None, "wiring.modulated"),
        (Denoiser, "own gains", "wiring.modulated"),
        (Denoiser, "as in PixArt", "wiring.cross-norm-spared"),
        (Stages, None, "mask.windows"),
        (Classifier, "bias", "scores.offset-bias"),
        (Classifier, "rotary", "positions.rotary"),
        (Classifier, "mixed rotary", "positions.rotary"),
        (Classifier, "pooled", "positions.rotary"),
        (Detector, None, "positions.on-queries-and-keys"),
    ],
)
def test_a_sound_model_is_a_variant(kind, way, design):
    report = checked(kind, way)
    assert report.verdict == "variant", report
    assert design in [each.id for each in report.findings]


@pytest.mark.parametrize(
    "kind, slip, cause",
    [
        (Denoiser, "unscaled", "attention.scale"),
        (Denoiser, "first row's condition", "call.rows-mix"),
        (Denoiser, "timestep unused", "condition.unused"),
        (Denoiser, "text mask unused", "mask.given-padding-seen"),
        (Denoiser, "patches in a row", "layout.patches-moved"),
        (Denoiser, "sides swapped", "layout.patches-moved"),
        (Stages, "shift unmasked", "mask.window-joins-edges"),
        (Stages, "roll not undone", "layout.not-put-back"),
        (Detector, "no residual", "wiring.residual-missing"),
    ],
)
def test_a_slip_is_named_alone(kind, slip, cause):
    report = checked(kind, slip)
    assert [each.id for each in report.findings if each.severity == "fault"] == [cause], report


@pytest.mark.parametrize(
    "kind, slip",
    [
        (Denoiser, "no positions"),
        (Stages, "a running sum between"),
        (Stages, "stage dropped"),
        (Classifier, "scrambled bias"),
        (Classifier, "pooled by scrambled keys"),
    ],
)
def test_sound_layers_alone_make_no_pass(kind, slip):
    assert not checked(kind, slip)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gains = nn.LayerNorm(WIDTH, elementwise_affine=False), nn.Linear(WIDTH, 2 * WIDTH)
        self.attention, self.feed = Attention(), feed_forward(WIDTH)

    def forward(self, x, anything):
        early, late = self.gains(anything)[:, None].chunk(2, -1)
        x = x + self.attention(self.norm(x) * early)
        return x + self.feed(self.norm(x) * late)


def test_a_condition_is_guessed_under_any_name():
    assert check(Block()).verdict == "variant"


def test_padding_must_not_leak_through_a_convolution():
    assert checked(Conformer, None).verdict != "deviates"
    assert checked(Conformer, "padding convolved").verdict == "deviates"


class Recurrent(nn.Module):
    """A decaying sum, which is its cache too. A long input gets it chunk by chunk."""

    def __init__(self, forgets):
        super().__init__()
        self.forgets, self.words, self.head = forgets, nn.Embedding(11, WIDTH), nn.Linear(WIDTH, 11)

    def forward(self, ids, cache=None):
        x, sums = self.words(ids), []
        total = torch.zeros_like(x[:, :1]) if cache is None else cache
        for number, chunk in enumerate(x.split(64, 1)):
            decay = 0.9 ** torch.arange(1.0, chunk.size(1) + 1)[:, None]
            sums.append(decay * ((chunk / decay).cumsum(1) + (0 if self.forgets and number else total)))
            total = sums[-1][:, -1:]
        return self.head(x + torch.cat(sums, 1).tanh()), total


@pytest.mark.parametrize("forgets", [False, True])
def test_a_recurrent_layer_in_chunks_equals_its_own_steps(forgets):
    report = check(Recurrent(forgets))
    assert [each.id for each in report.findings if each.severity == "fault"] == ["cache.differs"] * forgets, report


class Masking(plain.Layer):
    def forward(self, x):
        kept = torch.rand(x.shape[:2]).argsort(1)[:, :4, None]
        return super().forward(x.take_along_dim(kept, 1))


class Stretched(plain.Words):
    def forward(self, ids):
        return self.words(ids) + F.interpolate(self.places.weight.T[None], ids.size(1), mode="linear").mT


def with_stretched_positions():
    model = plain.Model(plain.Layer)
    model.words, model.head = Stretched(), nn.Linear(plain.D, 3)
    return model


@pytest.mark.parametrize("build", [Masking, with_stretched_positions])
def test_what_released_models_do_on_purpose_is_not_blamed(build):
    assert check(build()).verdict == "unchecked"


class Joint(nn.Module):
    """Two streams, each with weights of its own, meet in one attention."""

    def __init__(self, slip, is_last):
        super().__init__()
        self.slip, self.kept = slip, 1 if is_last else 2
        self.sides = nn.ModuleList(plain.Layer() for _ in range(2))
        if is_last:  # nothing reads the text after it
            del self.sides[1].attention.o, self.sides[1].b, self.sides[1].ff

    def heads(self, name, side, x):
        projected = getattr(side.attention, name)(side.a(x))
        if self.slip == "text split by a reshape" and side is self.sides[1]:
            return projected.view(len(x), plain.H, -1, plain.E)
        return projected.view(len(x), -1, plain.H, plain.E).transpose(1, 2)

    def forward(self, x, text):
        both, lengths = [*zip(self.sides, (x, text), strict=True)], [x.size(1), text.size(1)]
        q, k, v = ([self.heads(name, *each) for each in both] for name in "qkv")
        v = v[::-1] if self.slip == "values in another order" else v
        apart = torch.block_diag(*(torch.ones(each, each) for each in lengths)) > 0
        joined = (torch.cat(each, 2) for each in (q, k, v))
        mixed = F.scaled_dot_product_attention(*joined, apart if self.slip == "streams kept apart" else None)
        mixed = mixed.transpose(1, 2).flatten(2)
        mixed = mixed.split(lengths[::-1], 1)[::-1] if self.slip == "cut the other way" else mixed.split(lengths, 1)
        summed = [each + side.attention.o(own) for (side, each), own in zip(both[: self.kept], mixed, strict=False)]
        sides = [self.sides[0]] * 2 if self.slip == "the image's feed-forward for both" else self.sides
        return tuple(each + side.ff(side.b(each)) for side, each in zip(sides, summed, strict=False))


class TwoStreams(nn.Module):
    def __init__(self, slip=None):
        super().__init__()
        self.patches = nn.Conv2d(3, plain.D, 3, 2)
        self.layers = nn.ModuleList([Joint(slip, False), Joint(slip, True)])

    def forward(self, image, text):
        x = self.patches(image).flatten(2).mT
        (x,) = self.layers[1](*self.layers[0](x, text))
        return x.mT.unflatten(2, (3, 3))

    @staticmethod
    def example():
        return (torch.randn(2, 3, 7, 7), torch.randn(2, 6, plain.D)), {}


def test_joint_attention_is_a_variant():
    report = checked(TwoStreams, None)
    assert report.verdict == "variant", report
    assert "attention.joint" in [each.id for each in report.findings]


@pytest.mark.parametrize(
    "slip, cause",
    [
        ("values in another order", "attention.streams-mixed-up"),
        ("cut the other way", "attention.streams-mixed-up"),
        ("text split by a reshape", "attention.head-split"),
        ("the image's feed-forward for both", "parameters.unused"),
        ("streams kept apart", "condition.unused"),
    ],
)
def test_a_slip_between_two_streams_is_named(slip, cause):
    report = checked(TwoStreams, slip)
    assert cause in [each.id for each in report.findings if each.severity == "fault"], report


class Speech(nn.Module):
    """Frames of 4 samples, under a mask with an entry for each sample. With places it is judged layer by layer."""

    def __init__(self, slip, has_places):
        super().__init__()
        self.slip, self.frames = slip, nn.Conv1d(1, WIDTH, 6, 4)
        self.norm = nn.GroupNorm(WIDTH, WIDTH) if slip == "a norm over time" else nn.Identity()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 3, 40, batch_first=True)
        self.places = nn.Conv1d(WIDTH, WIDTH, 3, padding=1) if has_places else None

    def forward(self, sound, attention_mask=None):
        x = self.norm(self.frames(sound[:, None])).mT
        x = x + self.places(x.mT).mT if self.places else x
        if attention_mask is None:
            return self.layer(x)
        frames = (attention_mask.view_as(sound).sum(1, keepdim=True) - 6) // 4 + 1
        frames = 2 * frames if self.slip == "twice too many frames" else frames
        return self.layer(x, src_key_padding_mask=torch.arange(x.size(1)) >= frames)


@pytest.mark.parametrize("slip", [None, "a norm over time", "twice too many frames"])
@pytest.mark.parametrize("has_places", [False, True])
def test_the_padding_of_a_sound_must_not_reach_its_frames(slip, has_places):
    report = check(Speech(slip, has_places), example=((torch.randn(2, 90),), {}))
    assert [each.id for each in report.findings if each.severity == "fault"] == ["mask.given-padding-seen"] * bool(slip)
    assert bool(report) == (not slip), report


class Spectrogram(nn.Module):
    """Time is the first axis of a row, and it would take a mask along either."""

    def __init__(self):
        super().__init__()
        self.frames, self.layer = nn.Conv1d(50, WIDTH, 3, 2), nn.TransformerEncoderLayer(WIDTH, 3, 40, batch_first=True)

    def forward(self, features, attention_mask=None):
        x = self.frames(features.mT).mT
        return self.layer(x, src_key_padding_mask=None if attention_mask is None else attention_mask[:, 2:40:2] == 0)


def test_a_mask_along_the_wrong_axis_of_a_spectrogram_carries_no_blame():
    assert check(Spectrogram(), example=((torch.randn(2, 40, 50),), {})).verdict == "conforms"


class OnePatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.layer = nn.Conv2d(3, plain.D, 4, 4), plain.Layer()

    def forward(self, image, position_ids=None):
        return self.layer(self.patches(image).flatten(2).mT)


def test_an_image_of_one_patch_is_no_reason_to_crash():
    report = check(OnePatch(), example=((torch.randn(2, 3, 4, 4),), {}))
    assert "unchecked.crash" not in [each.id for each in report.findings], report

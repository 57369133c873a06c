"""Faults that show only in a module's own dtype, and sound code that looks like them."""

import functools
import inspect
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from strangers import WIDTH, Block
from torch import nn

from transformer_spec import check
from transformer_spec.calling.convention import Convention
from transformer_spec.laws.precision import own_precision
from transformer_spec.tracing.borrow import borrow

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FREQUENCIES = 100 ** -torch.linspace(0, 1, WIDTH)


class Around(nn.Module):
    """Two projections around one step."""

    def __init__(self, step):
        super().__init__()
        self.step, self.first, self.last = step, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("frequencies", FREQUENCIES.clone())
        self.register_buffer("table", torch.linspace(0, 1, 600)[:, None].repeat(1, WIDTH))
        self.frozen = nn.Parameter(FREQUENCIES.clone(), requires_grad=False)

    def forward(self, x):
        return self.last(self.step(self, self.first(x)))


def probe(module):
    parameters = inspect.signature(module.forward).parameters
    with borrow(module) as borrowed:
        borrowed.randomise(0)
        return own_precision(borrowed, Convention(module, parameters, {"x": "x"}, {"x": WIDTH}), None, 520)


def places(x):
    return torch.arange(x.size(1))[:, None]


def under_autocast(m, x):
    with torch.autocast("cpu"):
        angles = places(x).float() @ m.frequencies[None]
    return x * angles.cos()


def for_a_gpu(m, x):
    with torch.autocast("cuda"):
        return m.first(x.half())


def through_a_view(m, x):
    filled = torch.zeros(x.shape)
    filled[:].copy_(x * 300)
    return filled.to(x).sin()


ROTARY, POSITIONS = "rotary.low-precision", "positions.low-precision"
FAULTS = {
    "places cast": (F32, ROTARY, lambda m, x: x * (places(x).bfloat16().float() * m.frequencies).cos()),
    "angles in the model's dtype": (BF16, ROTARY, lambda m, x: x * (places(x).type_as(x) * m.frequencies).sin()),
    "angles in float16": (F16, ROTARY, lambda m, x: x * (places(x) * m.frequencies).sin()),
    "frozen frequencies": (BF16, ROTARY, lambda m, x: x * (places(x) * m.frozen).sin()),
    "polar": (F32, ROTARY, lambda m, x: (x * torch.polar(torch.ones(1), places(x).bfloat16().float())).real),
    "complex exp": (F32, ROTARY, lambda m, x: (x * torch.exp(1j * places(x).bfloat16().float())).real),
    "rotary gather": (BF16, ROTARY, lambda m, x: x * m.table[places(x)[:, 0].to(x).long()]),
    "sinusoid": (BF16, POSITIONS, lambda m, x: x + (places(x) * m.frequencies).sin()),
    "gather": (BF16, POSITIONS, lambda m, x: x + F.embedding(places(x)[:, 0].to(x).long(), m.table)),
    "float32 constant": (BF16, "precision.raises", lambda m, x: x + torch.ones(WIDTH)),
    "never cast back": (F16, "precision.raises", lambda m, x: x.float()),
    "float64 from numpy": (F32, "precision.raises", lambda m, x: x + torch.from_numpy(np.ones(WIDTH))),
    "squares overflow": (F16, "precision.not-finite", lambda m, x: (x * 1e3).square() / 1e6),
}
SOUND = {
    "cosines cast afterwards": lambda m, x: x * (places(x).float() * m.frequencies.float()).cos().to(x),
    "frozen frequencies": lambda m, x: x * (places(x) * m.frozen.float()).cos().to(x),
    "gather from a cast table": lambda m, x: x * m.table.to(x)[places(x)[:, 0]],
    "sine as an activation": lambda m, x: (x * 300).sin(),
    "sine of data written through a view": through_a_view,
    "routing": lambda m, x: x + m.table[x.argmax(-1)],
    "random phase": lambda m, x: x * (300 * torch.rand(WIDTH, dtype=x.dtype)).cos(),
    "small exact places": lambda m, x: x + m.table[(places(x)[:, 0] % 7).to(x).long()],
    "moved to a gpu": lambda m, x: x.cuda() + torch.ones(1, device="cuda").to("cuda", x.dtype),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_dtype_and_line(name):
    dtype, id, step = FAULTS[name]
    (finding,) = probe(Around(step).to(dtype)).findings
    assert finding.id == id
    assert ("bfloat16" if dtype == F32 and id == ROTARY else str(dtype)[6:]) in finding.summary
    if id in (ROTARY, POSITIONS):
        assert (finding.places[0].file, finding.places[0].line) == (__file__, step.__code__.co_firstlineno)
    elif id == "precision.raises":
        assert finding.places[0].file == __file__ and "RuntimeError" in finding.evidence


def test_angles_under_autocast_are_caught():
    assert [finding.id for finding in probe(Around(under_autocast)).findings] == [ROTARY]


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
@pytest.mark.parametrize("name", SOUND)
def test_sound_code_raises_no_alarm(name, dtype):
    evidence = probe(Around(SOUND[name]).to(dtype))
    assert not evidence.findings and not evidence.not_exercised
    assert len(evidence.phrases) == (dtype != F32)


def test_the_long_pass_is_skipped_or_cut_short():
    def lengths(step):
        before, after = set(), set()
        module = Around(step).bfloat16()
        module.first.register_forward_hook(lambda m, args, output: before.add(output.size(1)))
        module.last.register_forward_hook(lambda m, args, output: after.add(output.size(1)))
        probe(module)
        return max(before), max(after)

    assert lengths(SOUND["cosines cast afterwards"]) == (5, 5)
    assert lengths(FAULTS["sinusoid"][2]) == (520, 5)


@functools.cache
def cached_ones():
    return torch.ones(WIDTH)


@pytest.mark.parametrize(
    ("dtype", "step"),
    [(BF16, lambda m, x: torch.fft.fft(x).real), (F32, lambda m, x: x + cached_ones()), (F32, for_a_gpu)],
    ids=["no kernel", "our float64 in its cache", "autocast for a gpu"],
)
def test_what_cannot_run_here_is_not_exercised(dtype, step):
    evidence = probe(Around(step).to(dtype))
    assert not evidence.findings and len(evidence.not_exercised) == 1


def test_inputs_may_have_the_dtype_of_the_first_layer():
    module = Around(lambda m, x: x.bfloat16()).bfloat16()
    module.first.float()
    module.more = nn.Linear(WIDTH, WIDTH).bfloat16()
    assert not probe(module).findings


def test_a_fill_that_float16_cannot_hold_deviates():
    class Optional(Block):
        def forward(self, x, mask=None):
            return super().forward(x, mask)

    report = check(Optional().half())
    (finding,) = (each for each in report.findings if each.severity == "fault")
    assert report.verdict == "deviates"
    assert finding.id == "precision.raises" and "padded" in finding.evidence


def test_the_loss_in_half_precision_stands_beside_torchs():
    report = check(nn.TransformerEncoderLayer(WIDTH, 2, 24, batch_first=True).bfloat16())
    (phrase,) = (each for each in report.reading if "bfloat16" in each)
    ours, torchs = map(float, re.findall(r"\d\.\de-\d+", phrase))
    assert report.verdict == "conforms"
    assert 1e-3 < ours < 5e-2 and 1 / 3 < ours / torchs < 3

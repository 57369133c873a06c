"""The catalogue of today's designs is what it says: sound entries equal a formula, and faults change the output."""

from functools import partial

import pytest
import torch
from modern import FAULTS, SOUND, reference
from modern.base import WIDTH, WORDS, Attention, Experts, FeedForward, Layer, Model, Norm
from modern.experts import ExpertsByGroupedMm

from transformer_spec.core.compare import assert_same, difference

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
FORMULAS = {Norm: reference.norm, FeedForward: reference.feed_forward, Experts: reference.experts}


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        yield


def padding(length):
    """1 at words. The first row is padded on the left, and the second on the right."""
    return torch.stack([torch.arange(length) >= 2, torch.arange(length) < length - 3]).long()


def on_one_row(module):
    return lambda x: module(x[None])[0]


def by_formula(entry, part, row, real):
    weights = {name: weight.double() for name, weight in part.state_dict().items()}
    if entry.kind is Attention:
        formula = partial(reference.attention, real=real, layer=part.layer)
    elif entry.kind is Layer:
        formula = partial(reference.layer, attend=on_one_row(part.attention), feed=part.feed_forward)
    elif entry.kind is Model:
        formula = partial(reference.model, layers=[on_one_row(layer) for layer in part.layers])
    else:
        formula = FORMULAS[entry.kind]
    return formula(weights, row.double() if row.is_floating_point() else row, **entry.formula)


def test_the_catalogue_is_whole():
    entries = SOUND + FAULTS
    assert len(SOUND) >= 45 and len(FAULTS) >= 55
    assert (
        len({entry.name for entry in entries}) == len({entry.statement for entry in entries} - {None}) == len(entries)
    )


@pytest.mark.parametrize("entry", SOUND, ids=repr)
def test_a_sound_entry_equals_its_formula(entry):
    dtype = torch.float32 if entry.part is ExpertsByGroupedMm else torch.float64
    model = entry.module().to(dtype)
    assert model(torch.randint(WORDS, (2, 7)), padding(7)).isfinite().all()
    length = 70 if entry.kind is Attention else 9  # beyond every context and window
    spread = 8 if entry.kind is FeedForward else 1  # beyond the clamps
    for path in {entry.path, entry.path.replace("1", "0")}:
        part, x = model.get_submodule(path), spread * torch.randn(2, length, WIDTH, dtype=dtype)
        x = torch.randint(WORDS, (2, length)) if entry.kind is Model else x
        runs = [(part(x), torch.ones(2, length))]
        if entry.kind is Attention:
            runs += [(part(x, padding(length)), padding(length)), (part(x[:, :4]), torch.ones(2, 4))]
        for output, mask in runs:
            rows = zip(x[:, : mask.size(1)], mask.bool(), strict=True)
            assert_same(output, torch.stack([by_formula(entry, part, *row) for row in rows]), entry.tolerance)


@pytest.mark.parametrize("entry", FAULTS, ids=repr)
def test_a_fault_changes_the_logits_of_its_sound_twin(entry):
    faulty, twin = entry.module(), entry.module(entry.twin)
    torch.testing.assert_close(faulty.state_dict(), twin.state_dict(), rtol=0, atol=0)
    ids, mask = torch.randint(WORDS, (2, entry.length)), padding(entry.length)
    errors = [difference(faulty(ids), twin(ids)), difference(faulty(ids, mask)[mask == 1], twin(ids, mask)[mask == 1])]
    rounding = difference(twin(ids), twin.double()(ids))
    assert max(100 * rounding if entry.dtype == torch.float32 else 3 * rounding, 1e-3) < max(errors) < torch.inf

"""Each seeded fault of a training loop is named, and nothing that people do on purpose is blamed."""

import pytest
import torch
from torch import nn
from watching import training
from watching.training import train

from transformer_spec import watch
from transformer_spec.judging.clauses import training_clauses

pytestmark = pytest.mark.filterwarnings("ignore:(Detected call of `lr_scheduler|Using `torch.compile)")
FAULTS = {
    "never cleared": "gradients.never-cleared",
    "cleared early": "gradients.cleared-inside-window",
    "mean of means": "accumulation.mean-of-means",
    "divided twice": "accumulation.divided-twice",
    "clips late": "clipping.without-effect",
    "clips scaled": "clipping.while-scaled",
    "unshifted": "labels.unshifted",
    "shifted twice": "labels.shifted-twice",
    "padding counted": "labels.padding-counted",
    "end is padding": "labels.end-token-ignored",
    "softmax": "training-loss.not-of-logits",
    "reshaped": "training-loss.not-of-logits",
    "detached term": "training-loss.term-without-gradient",
    "head left out": "optimizer.parameters-left-out",
    "stale optimizer": "optimizer.stale-parameters",
    "bfloat16 weights": "optimizer.updates-rounded-away",
    "stuck adapter": "optimizer.stuck-at-zero",
    "schedule by micro-batch": "schedule.by-micro-batch",
    "left in eval": "mode.left-in-eval",
    "validates with dropout": "mode.validates-with-dropout",
    "average kept": "validation.changes-weights",
    "schedule in validation": "validation.advances-schedule",
    "left in eval for a while": "mode.left-in-eval",
    "softmax in validation": "training-loss.not-of-logits",
    "decay swapped": "optimizer.decay-swapped",
    "aliased best": "snapshot.aliases-the-weights",
    "same batch": "batches.always-the-same",
    "aliased average": "snapshot.aliases-the-weights",
    "no mask": "run.sees-the-future",
    "rows mix": "run.rows-mix",
    "packed without a mask": "run.documents-mix",
    "late binding": "gradient.checkpointing",
}
NOTES = {
    "clips often": "clipping.each-micro-batch",
    "decay by name": "optimizer.uneven-decay",
    "large logits": "training-loss.starts-high",
}
CHOICES = [
    *("nothing", "summed loss", "frozen part", "rate 0 first", "two optimizers", "schedule by epoch"),
    *("auxiliary term", "masked words", "autoencoder", "packed", "checkpoints"),
    *("average validated", "constrained weights"),
    *("autocast", "scaler", "fused", "workers", "compiled"),
]


def report_of(*switches, **options):
    with torch.random.fork_rng([]), watch(6, **options) as run:
        train(*switches)
    return run.report


def faults(report):
    return [each for each in report.findings if each.severity == "fault"]


@pytest.mark.parametrize("switch", FAULTS)
def test_a_fault_is_named_with_its_clause_and_its_line(switch):
    report = report_of(switch)
    assert report.verdict == "deviates" and [each.id for each in faults(report)] == [FAULTS[switch]]
    assert faults(report)[0].clause in [each.id for each in report.clauses if each.status == "failed"]
    assert faults(report)[0].places[0].file == training.__file__


@pytest.mark.parametrize("switch", NOTES)
def test_what_may_be_meant_is_a_note(switch):
    report = report_of(switch)
    assert report.verdict == "conforms" and [each.id for each in report.findings] == [NOTES[switch]]


@pytest.mark.parametrize("switch", CHOICES)
def test_a_choice_is_not_blamed(switch):
    report = report_of(switch)
    assert (report.verdict, report.findings) == ("conforms", [])
    assert "run.gradients-are-its-own" in [each.id for each in report.clauses if each.status == "passed"]


@pytest.mark.parametrize("switch", ["nothing", "scaler", "checkpoints", "no mask"])
def test_the_run_goes_on_bit_for_bit(switch):
    with torch.random.fork_rng([]):
        alone, draws = train(switch)[0], torch.get_rng_state()
        with watch(4):
            watched = train(switch)[0]
        assert torch.equal(torch.get_rng_state(), draws)
    assert watched.training
    for one, other in zip(alone.parameters(), watched.parameters(), strict=True):
        assert torch.equal(one, other) and torch.equal(one.grad, other.grad) and one.dtype == other.dtype


def test_a_scaler_that_an_earlier_run_left_behind_is_not_taken_for_this_runs():
    earlier = torch.GradScaler("cpu")
    earlier.scale(torch.ones(()))
    assert report_of("nothing").findings == []


def test_a_law_that_was_not_reached_is_not_shown_as_passed():
    with watch() as run:
        train(steps=1)
    statuses = {each.id: each.status for each in run.report.clauses}
    assert statuses.keys() == {each.id for each in training_clauses()}
    assert statuses["run.validation-draws-nothing"] == statuses["run.gradients-are-its-own"] == "not run"


def test_a_fault_can_be_allowed():
    report_of("clips late", allow="clipping.without-effect").assert_conforms()
    with pytest.raises(AssertionError, match="clipping.without-effect"):
        report_of("clips late").assert_conforms()


def test_a_run_that_fails_or_takes_no_step_is_unchecked():
    with watch() as idle, pytest.raises(RuntimeError, match="when the `with` block ends"):
        _ = idle.report
    with pytest.raises(KeyError), watch() as failed:
        train(steps=2)
        raise KeyError
    assert idle.report.verdict == failed.report.verdict == "unchecked"
    with pytest.raises(ValueError, match="steps is 0"), watch(0):
        pass


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(training.WORDS, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)

    def forward(self, ids, padding):
        return self.head(self.layer(self.words(ids), src_key_padding_mask=padding)[:, 0])


@pytest.mark.parametrize(("is_masked", "found"), [(True, []), (False, ["run.padding-seen"])])
def test_a_padding_mask_that_is_never_passed(is_masked, found):
    torch.manual_seed(0)
    model, sentences = Classifier(), list(training.rows(lambda name: False))
    optimizer = torch.optim.SGD(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(ids, (ids == 0) & is_masked), ids[:, 0] % 3)
        loss.backward()
        return loss

    with watch() as run:
        for start in range(0, 48, 8):
            ids = training.padded(sentences[start : start + 8])
            optimizer.step(closure)
    assert [each.id for each in run.report.findings] == found and len(run.record.steps) == 6


def test_a_diffusion_objective_is_held_to_the_laws_of_steps():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with watch() as run:
        for noise in torch.randn(5, 3, 4):
            nn.functional.mse_loss(model(noise), noise).backward()
            optimizer.step()
    assert [each.id for each in run.report.findings] == ["gradients.never-cleared"]


def test_an_autoencoder_that_cannot_be_replayed_is_not_blamed_for_its_targets():
    encoder = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(24, 4))
    decoder = nn.Sequential(nn.Linear(4, 54), nn.Unflatten(1, (9, 6)))
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
    with watch() as run:
        for ids in torch.randint(9, (5, 4, 6), generator=torch.Generator().manual_seed(0)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(decoder(encoder(ids)), ids).backward()
            optimizer.step()
    assert [(each.id, each.severity) for each in run.report.findings] == [("labels.unshifted", "note")]

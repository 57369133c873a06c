"""`watch` around the real trainers of transformers, Accelerate and Lightning."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from watching.training import PAD, Model, padded, rows, summed_loss

from transformer_spec import watch

transformers, accelerate, lightning = map(pytest.importorskip, ["transformers", "accelerate", "lightning"])
pytestmark = pytest.mark.filterwarnings("ignore")
SENTENCES = list(rows(lambda name: False))


def faults(run):
    assert len(run.record.steps) == 6
    return [each.id for each in run.report.findings if each.severity == "fault" or each.cause.blocks]


@pytest.mark.parametrize(
    ("labelled", "found"),
    [
        (lambda ids: ids.masked_fill(ids == PAD, -100), []),
        (lambda ids: ids, ["labels.padding-counted"]),
        (lambda ids: F.pad(ids[:, 1:], (0, 1)).where(F.pad(ids[:, 1:], (0, 1)) != PAD, -100), ["labels.shifted-twice"]),
    ],
)
def test_the_trainer_of_transformers(tmp_path, labelled, found):
    def collate(sentences):
        ids = padded(sentences)
        return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labelled(ids)}

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=23, **sizes))
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 8, "report_to": []}
    arguments = transformers.TrainingArguments(tmp_path, remove_unused_columns=False, use_cpu=True, **options)
    with watch(6) as run:
        transformers.Trainer(model, arguments, collate, SENTENCES).train()
    assert faults(run) == found


def full_batches():
    return DataLoader(torch.randint(3, 23, (64, 9), generator=torch.Generator().manual_seed(0)), 4)


def mean_loss(model, batch, *switches):
    loss, count = summed_loss(model, batch, lambda *names: any(name in switches for name in names))
    return loss / count


@pytest.mark.parametrize(("divisor", "found"), [(1, []), (2, ["accumulation.divided-twice"])])
def test_accelerate(divisor, found):
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Model()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, full_batches(), scheduler)
    with watch(6) as run:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(mean_loss(model, batch) / divisor)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
    assert faults(run) == found


@pytest.mark.parametrize(("switch", "found"), [("", []), ("no mask", ["run.sees-the-future"])])
def test_lightning(switch, found):
    class Wrapped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return mean_loss(self.model, batch, switch)

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0, **quiet)
    with watch(6) as run:
        trainer.fit(Wrapped(), full_batches(), full_batches())
    assert faults(run) == found


def test_the_command_lets_datasets_keep_its_cache_in_the_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "rows.jsonl").write_text('{"x": 1.0}\n{"x": 2.0}\n')
    loading = "import datasets\ndatasets.load_dataset('json', data_files='rows.jsonl').map(dict)\n"
    (tmp_path / "train.py").write_text(loading + (Path(__file__).parents[2] / "examples" / "train.py").read_text())
    command = [sys.executable, "-c", "from transformer_spec.cli import app; app()", "watch", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "12 steps" in done.stdout, done.stdout + done.stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["rows.jsonl", "train.py"]

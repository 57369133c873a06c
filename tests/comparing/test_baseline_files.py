"""A baseline on disk, and the commands that write and read it."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from data.modules import EXAMPLES, Fused

from transformer_spec import record
from transformer_spec.comparing import store

DATA = Path(__file__).parents[1] / "data"
FORMAT_1 = DATA / "format-1"  # of examples/refactor/before.py:Model(depth=1). Never record it again
FORMAT_2 = DATA / "format-2"  # likewise
FUSED, AFTER = f"{DATA / 'modules.py'}:Fused", f"{EXAMPLES / 'after.py'}:Model"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "baseline"))


def test_a_baseline_of_format_1_opens_under_other_threads_and_kernels():
    command = [sys.executable, "-c", "from transformer_spec.cli import app; app()", "verify"]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "OMP_NUM_THREADS": "3"}
    done = subprocess.run([*command, f"{AFTER}(depth=1)", FORMAT_1], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "behaves as recorded" in done.stdout


def test_a_baseline_of_format_1_still_shows_a_change(invoke):
    code, output = invoke("verify", f"{AFTER}(depth=1, heads=4)", FORMAT_1)
    assert code == 1
    assert "First in: encoder.0.self, at `blocks.0`" in output
    assert "Options: was 2 heads; is 4 heads" in output


def test_a_baseline_of_format_2_verifies_a_refactor_and_shows_a_change(invoke):
    assert invoke("verify", f"{AFTER}(depth=1)", FORMAT_2)[0] == 0
    code, output = invoke("verify", f"{AFTER}(depth=1, eps=1e-6)", FORMAT_2)
    assert code == 1 and "It has eps 1e-06; the baseline has eps 1e-05" in output


def test_the_commands_record_verify_and_refuse_to_overwrite(invoke):
    assert invoke("record", FUSED, "[red]new/\x1b[2J")[1].startswith(r"Fused is recorded in [red]new/\x1b[2J Stored:")
    assert invoke("verify", FUSED, "[red]new/\x1b[2J")[0] == 0
    code, output = invoke("record", FUSED, "[red]new/\x1b[2J")
    assert code == 2
    assert "pass --overwrite" in output


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["verify", FUSED, "nowhere"], "There is no baseline in nowhere"),
        (["verify", FUSED, FORMAT_1], "does not fit: its input has width 8, expected token ids"),
        (["verify", FUSED, FORMAT_1, "--timeout", 1], "did not finish"),
        (["record", "missing.py:Net", "new"], "There is no file missing.py"),
        (["record", EXAMPLES / "after.py", "new"], "Name one module, as in"),
        (["record", FUSED, DATA / "modules.py" / "new"], "a file is in the way"),
    ],
)
def test_what_cannot_be_compared_exits_2(invoke, arguments, reason):
    code, output = invoke(*arguments)
    assert code == 2
    assert reason in output
    assert not list(Path().iterdir())


def edit(**changes):
    def change(manifest, tensors):
        manifest.write_text(json.dumps(json.loads(manifest.read_bytes()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (edit(format=4), "has format 4, and this release reads up to 3"),
        (edit(format="1"), "damaged: .* states no format"),
        (edit(sha256="../../other"), "damaged: .* holds no digest"),
        (edit(trials=[]), "damaged: .* not as it was written"),
        (lambda manifest, tensors: manifest.write_bytes(b"\xff{"), "damaged: transformer-spec.json cannot be read"),
        (lambda manifest, tensors: tensors.unlink(), "damaged: tensors-.* cannot be read"),
        (lambda manifest, tensors: tensors.write_bytes(tensors.read_bytes()[:-1] + b"?"), "not as it was written"),
    ],
)
def test_a_damaged_or_newer_baseline_is_refused_and_can_be_replaced(folder, damage, reason):
    snapshot = store.load(folder)
    damage(folder / store.MANIFEST, next(folder.glob("*.safetensors")))
    with pytest.raises(ValueError, match=reason):
        store.load(folder)
    store.save(snapshot, folder, overwrite=True)
    assert store.load(folder).facts == snapshot.facts


def test_a_baseline_with_a_true_digest_and_other_fields_is_damaged(folder):
    snapshot = store.load(folder)
    vars(snapshot.trials[0][0])["colour"] = "red"
    store.save(snapshot, folder, overwrite=True)
    with pytest.raises(ValueError, match="damaged: it does not follow format 1"):
        store.load(folder)


def test_a_reformatted_manifest_is_not_damaged(folder):
    manifest = folder / store.MANIFEST
    manifest.write_bytes(manifest.read_bytes().replace(b"\n", b"\r\n  "))
    assert store.load(folder).facts == store.load(FORMAT_1).facts


def test_overwriting_takes_a_flag_and_removes_only_the_old_tensors(folder):
    others = {"notes.txt": b"mine", "tensors-0123456789abcdef.safetensors": b"mine too"}
    for name, data in others.items():
        (folder / name).write_bytes(data)
    before = contents(folder)
    with pytest.raises(ValueError, match="holds a baseline already"):
        record(Fused(), folder)
    assert contents(folder) == before
    record(Fused(), folder, overwrite=True)
    assert store.load(folder).facts.name == "Fused"
    assert len(contents(folder)) == 4
    assert contents(folder).items() > others.items()


@pytest.mark.parametrize(("error", "raised"), [(KeyboardInterrupt,) * 2, (OSError(28, "No space left"), ValueError)])
@pytest.mark.parametrize("survived", [0, 1])
def test_an_interrupted_record_leaves_the_old_baseline_whole(folder, monkeypatch, error, raised, survived):
    before, snapshot, syncs = contents(folder), store.load(folder), []
    snapshot = replace(snapshot, facts=replace(snapshot.facts, name="Newer"))

    def sync(descriptor):
        if len(syncs) == survived:
            raise error
        syncs.append(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(raised):
        store.save(snapshot, folder, overwrite=True)
    assert store.load(folder).facts.name == "Model"
    assert contents(folder).items() >= before.items()
    assert not list(folder.glob(".*"))

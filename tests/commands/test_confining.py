"""Whatever a target's code writes, the user's files stay as they are."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from commands.support import ATTENTION, HEAD, invoke

from transformer_spec.targets.confining import landlock
from transformer_spec.targets.confining.overlay import Overlay
from transformer_spec.targets.isolation import isolated

JOB = """
import ctypes, glob, logging, os, shutil, sqlite3, subprocess, sys, tempfile
from pathlib import Path
import numpy, torch, safetensors.numpy, safetensors.torch

def run(code):
    try:
        exec(code, globals())
    except OSError as error:
        yield type(error).__name__
    else:
        yield seen
"""
ONES = "{'a': torch.ones(1)}"
# What the code does, and then reads back.
WRITERS = [
    ("open(KEPT, 'w').write('new'); seen = open(KEPT).read()", "new"),
    ("open(KEPT, 'a').write('!'); seen = Path(KEPT).read_text()", "kept!"),
    ("open(KEPT, 'x')", "FileExistsError"),
    ("open('absent/a', 'w')", "FileNotFoundError"),
    ("os.remove(KEPT); seen = os.path.exists(KEPT)", False),
    ("os.replace(KEPT, 'out/moved'); seen = os.listdir('out'), open('out/moved').read()", [["moved"], "kept"]),
    ("shutil.rmtree('out'); os.mkdir('out'); seen = os.listdir('out')", []),
    ("shutil.copy(KEPT, 'out/b.pt'); seen = sorted(map(os.path.basename, glob.glob('out/*')))", ["b.pt", "best.pt"]),
    ("os.makedirs('a/b'); os.makedirs('out', exist_ok=True); seen = os.path.isdir('a/b')", True),
    ("os.chmod(KEPT, 0o400); os.utime(KEPT, (0, 0)); seen = os.path.getmtime(KEPT)", 0),
    ("f = tempfile.NamedTemporaryFile(dir='out', delete=False); os.rename(f.name, KEPT); seen = open(KEPT).read()", ""),
    ("logging.FileHandler(KEPT, 'w').close(); seen = os.path.getsize(KEPT)", 0),
    ("sqlite3.connect('out/a.db').execute('create table a (b)'); seen = os.path.exists('out/a.db')", True),
    (f"torch.save({ONES}, KEPT); seen = os.path.getsize(KEPT) > 100", True),
    (f"safetensors.torch.save_file({ONES}, KEPT); seen = list(safetensors.torch.load_file(KEPT))", ["a"]),
    ("safetensors.numpy.save_file({'a': numpy.ones(1)}, KEPT); seen = os.path.getsize(KEPT) > 50", True),
    ("numpy.ones(2).tofile(KEPT); seen = numpy.fromfile(KEPT).tolist()", [1, 1]),
    ("numpy.memmap(KEPT, 'u1', 'r+')[0] = 75; seen = open(KEPT).read()", "Kept"),
]
if hasattr(torch.jit, "save"):
    WRITERS += [("torch.jit.script(torch.nn.ReLU()).save(KEPT); seen = os.path.getsize(KEPT) > 100", True)]
if find_spec("tokenizers"):
    WRITERS += [("from tokenizers import *; Tokenizer(models.BPE()).save(KEPT); seen = open(KEPT).read(1)", "{")]
UNKNOWN_WRITERS = ["subprocess.run([sys.executable, '-c', f'open({KEPT!r}, \"w\")']); seen = 'ran'"]


def files():
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in Path().rglob("*")}


@pytest.fixture
def run(write):
    sys.path.insert(0, str(Path(write("jobs/writer.py", JOB)).parent.resolve()))
    write("out/best.pt", "kept")

    def run(code, path="out/best.pt"):
        before = files()
        (seen,) = isolated("writer:run", f"KEPT = {path!r}\n{code}", timeout=60)
        assert files() == before
        return seen

    return run


@pytest.mark.parametrize(("code", "seen"), WRITERS)
def test_code_sees_its_own_changes_and_nobody_else_does(run, code, seen):
    assert [run(code), run(code, os.path.abspath("out/best.pt"))] == [seen, seen]


def test_linux_stops_the_writers_that_are_not_known(run):
    if sys.platform != "linux" or landlock._call(landlock.CREATE_RULESET, None, 0, landlock.ASK_VERSION) < 1:
        pytest.skip("this system has no Landlock")
    assert run("seen = ctypes.CDLL(None).unlink(KEPT.encode())") == -1
    assert run(*UNKNOWN_WRITERS) == "ran"


def test_elsewhere_the_known_writers_are_diverted_and_no_program_starts(run, write, monkeypatch):
    site = "import transformer_spec.targets.confining.landlock as l; l.restrict = lambda folders: False"
    monkeypatch.setenv("PYTHONPATH", str(Path(write("site/sitecustomize.py", site)).parent.resolve()))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setattr("transformer_spec.targets.isolation.IDLE", [])
    assert [run(code) for code, _ in WRITERS] == [seen for _, seen in WRITERS]
    assert run(*UNKNOWN_WRITERS) == "PermissionError"


def test_a_command_writes_its_output_and_nothing_beside_it(write):
    write("best.pt", "kept")
    target = write("net.py", f"{HEAD}{ATTENTION}torch.save(0, 'best.pt')") + ":Attention"
    for arguments in (
        ["check", target],
        ["record", target, "."],
        ["verify", target, "."],
        ["transfer", target, target, "--out", "new.safetensors"],
    ):
        assert invoke(*arguments).exit_code == 0
    assert Path("best.pt").read_bytes() == b"kept"
    assert sorted(each.suffix for each in Path().iterdir()) == [".json", ".pt", ".py", ".safetensors", ".safetensors"]


def test_the_overlay_alone(write, tmp_path):
    view = Overlay(str(tmp_path / "scratch" / "files"), (str(tmp_path / "scratch"),))
    kept = write("out/best.pt", "kept")
    assert (view.to_read(kept), view.to_write("scratch/a"), view.to_write(3)) == (kept, "scratch/a", 3)
    assert Path(view.to_move(kept)).read_text() == "kept" and not view.shows_real(kept)
    os.remove(view.to_remove(kept))
    assert not os.path.exists(view.to_read(kept)) and view.folders("out") == [view.copy_of("out"), "out"]
    with pytest.raises(FileExistsError):
        view.to_make("out")

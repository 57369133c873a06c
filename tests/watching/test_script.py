"""`transformer-spec watch`. Most tests run its worker in this process; the last ones run the real command."""

import json
import os
import pkgutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
from commands.support import COMMAND, invoke, notebook

HEAD = """import sys, torch
from torch import nn
torch.manual_seed(0)
model, data = nn.Linear(4, 1), torch.randn(64, 8, 4)
optimizer = torch.optim.Adam(model.parameters())
"""
LOOP = """for batch in data:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""
NEVER_CLEARED = LOOP.replace("    optimizer.zero_grad()\n", "")
SCHEDULER = "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)\n"
RESUMES = """start, parts = 0, {"model": model, "optimizer": optimizer, "scheduler": scheduler}
if "--resume" in sys.argv:
    saved = torch.load("last.pt", weights_only=True)
    start = 0 if "place" in sys.argv else saved["step"]
    for name in parts.keys() - {*sys.argv}:
        parts[name].load_state_dict(saved[name])
for step in range(start, 64):
    optimizer.zero_grad()
    model(data[step]).square().mean().backward()
    optimizer.step()
    scheduler.step()
    if step == 3 and "--resume" not in sys.argv:
        torch.save({"step": 4} | {name: part.state_dict() for name, part in parts.items()}, "last.pt")
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
        return name

    return write


@pytest.fixture
def inline(write, monkeypatch):
    def isolated(job, *arguments, timeout, scratch):
        with torch.random.fork_rng([]):
            return json.loads(json.dumps([*pkgutil.resolve_name(job)(*arguments)]))

    monkeypatch.setattr("transformer_spec.commands.watch.isolated", isolated)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["script"])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")


def watched(*arguments):
    result = invoke("watch", "--json", *arguments)
    reports = json.loads(result.stdout[result.stdout.index("{\n") :])["reports"]
    return result.exit_code, reports[-1], [each["id"] for each in reports[-1]["findings"]]


def test_it_stops_after_the_steps_and_hands_on_the_scripts_options(write, inline):
    script = write("train.py", HEAD + "assert sys.argv[1:] == ['--steps', '99']\n" + LOOP + "raise KeyError")
    code, report, found = watched("--steps", "5", script, "--steps", "99")
    assert (code, found, len(report["steps"])) == (0, [], 5)


def test_a_finding_has_the_line_of_the_script(write, inline):
    result = invoke("watch", "--html", "page.html", write("train.py", HEAD + NEVER_CLEARED))
    assert result.exit_code == 1 and "train.py deviates" in result.stdout and "At train.py:8" in result.stdout
    assert Path("page.html").read_text(encoding="utf-8").count("<polyline") == 4
    assert watched("--allow", "gradients.never-cleared", "train.py")[0] == 0


def test_a_notebook_and_a_module_are_run(write, inline):
    write("package/__init__.py", ""), write("package/train.py", HEAD + NEVER_CLEARED)
    assert watched("-m", "package.train")[2] == ["gradients.never-cleared"]
    _, report, found = watched(write("run.ipynb", notebook("!pip install x\n%time 1\n" + HEAD, NEVER_CLEARED)))
    assert found == ["gradients.never-cleared"] and report["findings"][0]["places"][0]["file"].endswith("cell 3")
    del sys.modules["package"]


@pytest.mark.parametrize(("rest", "found"), [("", ["schedule.never-stepped"]), ("scheduler.step()", [])])
def test_a_scheduler_that_stands_still_is_blamed_only_if_no_line_steps_it(write, inline, monkeypatch, rest, found):
    script = Path(write("train.py", HEAD + SCHEDULER + LOOP + rest)).resolve()
    monkeypatch.setattr("transformer_spec.watching.surroundings._users_files", lambda: {str(script)})
    assert watched("train.py")[2] == found


@pytest.mark.parametrize(("rest", "said"), [("1 / 0", "ZeroDivisionError"), ("", "no optimizer step")])
def test_a_script_that_fails_or_takes_no_step_is_unchecked(write, inline, rest, said):
    result = invoke("watch", write("train.py", HEAD + rest))
    assert result.exit_code == 2 and said in result.stdout
    assert ('train.py", line 6' in result.stderr) == bool(rest) and "runpy" not in result.stderr


@pytest.mark.parametrize(
    ("forgotten", "said"),
    [("optimizer", "the optimizer's state"), ("place", "the place in the data"), ("model", "not seen to resume")],
)
def test_a_resumed_run_is_held_to_the_one_that_went_on(write, inline, forgotten, said):
    write("train.py", HEAD + SCHEDULER + RESUMES)
    assert watched("--resume-with", "--resume", "train.py")[::2] == (0, [])
    code, report, _ = watched("--resume-with", f"--resume {forgotten}", "train.py")
    assert code == (2 if forgotten == "model" else 1) and said in report["findings"][0]["summary"]


@pytest.mark.parametrize("arguments", [[], ["missing.py"], ["--resume-with", "'", __file__]])
def test_bad_arguments_are_refused(arguments):
    result = invoke("watch", *arguments)
    assert result.exit_code == 2 and result.stderr and not result.stdout


def test_the_checkpoint_is_resumed_from_and_the_users_own_is_kept(write):
    write("train.py", HEAD + SCHEDULER + RESUMES), write("last.pt", "the user's")
    assert watched("--resume-with", "--resume", "train.py")[::2] == (0, [])
    assert sorted(os.listdir()) == ["last.pt", "train.py"] and Path("last.pt").read_text() == "the user's"


def test_a_script_that_runs_out_of_time_is_unchecked(write):
    code, report, _ = watched("--timeout", "1", write("train.py", "import time\ntime.sleep(600)"))
    assert code == 2 and "1 s" in report["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="it looks into /proc")
def test_ctrl_c_leaves_no_process_behind(write):
    child = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
    text = f"import os, subprocess, sys, time\nprint(os.getpid(), {child}.pid, file=sys.stderr)\ntime.sleep(600)"
    listening = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background ignores it
    arguments = [*COMMAND, "watch", "--timeout", "90", write("train.py", text)]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=listening) as command:
        started = next(line for line in command.stderr if line[:1].isdigit()).split()
        command.send_signal(signal.SIGINT)
        command.wait(60)

    def runs(number):
        status = Path(f"/proc/{number}/status")
        return status.exists() and "zombie" not in status.read_text()

    for _ in range(200):
        time.sleep(0.05 * any(map(runs, started)))
    assert len(started) == 2 and not any(map(runs, started))

"""The process in which a target runs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from commands.support import ATTENTION, COMMAND, HEAD, notebook, reports

from transformer_spec.targets.isolation import Stopped, cores, isolated

JOB = "import os, sys, time\ndef run(code):\n  exec(code)\n  yield vars(os).get('mark')\n"


@pytest.fixture
def run(write):
    sys.path.insert(0, str(Path(write("作业/job.py", JOB)).parent.resolve()))
    return lambda code, timeout=60: list(isolated("job:run", code, timeout=timeout))


def test_one_job_leaves_nothing_for_the_next(run):
    assert [run("os.mark = 1"), run("")] == [[1], [None]]


def test_a_job_has_the_commands_folder_and_environment(run, monkeypatch):
    monkeypatch.setenv("MARK", "a")
    assert run("os.mark = os.getcwd(), os.environ['MARK']") == [[os.getcwd(), "a"]]


@pytest.mark.parametrize(
    ("code", "timeout", "message"),
    [
        ("os._exit(0)", 60, "exited with code 0"),
        ("1 / 0", 60, "itself failed.*\nZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), 9)", 60, "signal 9"),
        ("os.abort()", 60, "It stood at 作业.job.py:3"),
        ("time.sleep(1000)", 1, r"did not finish within 1 s.*\nIt stood at 作业.job.py:3\n    exec\(code\)"),
        ("9**9**9", 1, "It stood at 作业.job.py:3"),  # never lets go of the interpreter
    ],
)
def test_a_job_that_dies_or_hangs_is_stopped_at_its_line(run, code, timeout, message):
    with pytest.raises(Stopped, match=message):
        run(code, timeout)
    assert run("os.mark = 1") == [1]


def test_a_job_that_switches_its_timer_off_is_still_stopped(run, monkeypatch):
    monkeypatch.setattr("transformer_spec.targets.isolation.GRACE", 0)
    with pytest.raises(Stopped, match="did not finish"):
        run("import faulthandler; faulthandler.cancel_dump_traceback_later(); time.sleep(1000)", 1)


def test_without_fork_each_job_has_a_fresh_process(run, write, monkeypatch):
    site = write("site/sitecustomize.py", "import transformer_spec.targets.server as s; s.FORKS = False")
    monkeypatch.setenv("PYTHONPATH", str(Path(site).parent.resolve()))
    monkeypatch.setattr("transformer_spec.targets.isolation.IDLE", [])
    assert [run("os.mark = os.getppid()"), run("")] == [[os.getpid()], [None]]
    with pytest.raises(Stopped, match="It stood at"):
        run("time.sleep(1000)", 1)


def test_real_targets_that_misbehave_do_not_spoil_the_rest(write, tmp_path):
    files = {
        "dies.py": "import os; os._exit(0)",
        "asks.py": "name = input()",
        "patches.py": "import torch; torch.nn.MultiheadAttention = None; exit()",
        "prints.py": "import argparse, os; argparse.ArgumentParser().parse_args(); print('{'); os.write(1, b'noise')",
    }
    targets = [f"{write(name, source)}:nn.MultiheadAttention(8, 2)" for name, source in files.items()]
    write("tokenize.py", "raise SystemExit(1)")
    (long := tmp_path / ("x" * 200)).mkdir()
    before = sorted(tmp_path.iterdir())
    command = [*COMMAND, "check", "--json", "--jobs", "2", *targets]
    result = subprocess.run(command, input=b"Ada\n", capture_output=True, env=os.environ | {"TMPDIR": str(long)})
    dies, asks, exits, prints = json.loads(result.stdout)["reports"]
    assert "exited with code 0" in dies["error"] and "EOFError" in asks["error"] and "patches.py:1" in exits["error"]
    assert prints["verdict"] == "conforms" and b"noise" in result.stderr and result.returncode == 2
    assert sorted(tmp_path.iterdir()) == before


def test_a_notebook_that_hangs_shows_its_cell(write):
    write("work.ipynb", notebook(HEAD, ATTENTION.replace("scores = ", "while True: scores = ")))
    (report,) = reports("work.ipynb", "--timeout", "8")
    assert report["target"] == "work.ipynb:Attention"
    assert "It stood at work.ipynb:cell 3:9\n    while True:" in report["error"]


def test_a_failure_to_load_our_own_code_shows_its_cause():
    with pytest.raises(Stopped, match="ModuleNotFoundError: No module named 'transformer_spec.absent'"):
        list(isolated("transformer_spec.absent:job", timeout=60))


@pytest.mark.parametrize(("limit", "expected"), [("150000 100000", 2), ("max 100000", 64), ("-1 100000", 64)])
def test_jobs_keep_to_a_containers_limit(write, monkeypatch, limit, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("transformer_spec.targets.isolation.CPU_LIMITS", [["absent"], [write("cpu.max", limit)]])
    assert cores() == expected

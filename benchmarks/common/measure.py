"""Ratios from one run, and a table that holds them against their targets."""

import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import torch

Work = Callable[[], object]

# CPU time on one thread hardly depends on what else the machine is doing.
torch.set_num_threads(1)


class Figure(NamedTuple):
    name: str
    value: float
    bound: Literal["at least", "at most"] | None = None
    target: float = 0.0

    @property
    def missed(self) -> bool:
        holds = {"at least": self.value >= self.target, "at most": self.value <= self.target, None: True}
        return not holds[self.bound]


def seconds(work: Work) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def process_seconds(*arguments: str, folder: str | None = None) -> float:
    """CPU seconds of a Python process and all that it starts."""
    before = os.times()
    subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def import_seconds() -> float:
    """The unit that commands are measured in."""
    return median(process_seconds("-c", "import torch") for _ in range(3))


def time_ratio(first: Work, second: Work, pairs: int) -> float:
    """The median of time(first) / time(second) over runs in pairs, which take turns to go first."""
    first(), second()  # warm up
    ratios = []
    for pair in range(pairs):
        times = {work: seconds(work) for work in ((first, second) if pair % 2 else (second, first))}
        ratios.append(times[first] / times[second])
    return median(ratios)


def peak_bytes(work: Work) -> int:
    """The most tensor memory that `work` holds at once, beyond what was there before, by torch's allocator."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"]
    held = peak = 0
    for event in sorted((event for event in events if event["name"] == "[memory]"), key=lambda event: event["ts"]):
        held += event["args"]["Bytes"]
        peak = max(peak, held)
    return peak


def peak_resident_bytes() -> int:
    """The most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024  # macOS counts bytes, and Linux kilobytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def report(figures: Iterable[Figure]) -> None:
    """Print each figure as it comes. Exit with 1 if any target is missed."""
    print(f"torch {torch.__version__}, {platform.machine()}, CPU time on one thread")
    missed = False
    for figure in figures:
        verdict = f"{'MISSED' if figure.missed else 'ok':8}{figure.bound} {figure.target:g}" if figure.bound else ""
        print(f"{figure.name:60}{figure.value:8.2f}  {verdict}".rstrip(), flush=True)
        missed |= figure.missed
    raise SystemExit(int(missed))

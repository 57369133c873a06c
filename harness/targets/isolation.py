"""Run a stranger's code in a process of its own, so that a crash, a hang or a patched torch touches nothing else.

This is the command's side, and `server` is the other.
"""

import atexit
import contextlib
import json
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console

from .errors import where_it_stood
from .server import STACK, Request

GRACE = 10  # seconds. A job ends itself when its time is up, unless its code has switched that off
CPU_LIMITS = (  # a quota and its period, in the two versions of cgroups
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)
START = 600  # seconds for importing torch, which no job's timeout should pay for


class Stopped(Exception):
    """The process died or ran out of time."""


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    messages: "queue.Queue[dict[str, Any]]"


IDLE: list[Server] = []  # each has imported torch, and waits for a job
BUSY: list[Server] = []


def isolated(
    job: str,
    *arguments: Any,
    timeout: float,
    alone: bool = True,
    outputs: Sequence[str] = (),
    scratch: str | None = None,
) -> Iterator[Any]:
    """What the generator `module:function` yields, as JSON. It has `timeout` seconds for each item.

    It can change no file outside the folders of `outputs`. Several threads may call this at once. Their jobs are not
    `alone`, and get one core each and no progress line. Jobs that share a `scratch` folder see each other's files.
    """
    with (
        contextlib.nullcontext(scratch)
        if scratch
        else tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder
    ):
        dump = Path(folder, STACK)
        dump.touch()
        paths = [path for path in sys.path if path]
        request = Request(job, arguments, timeout, folder, outputs, os.getcwd(), paths, dict(os.environ), alone)
        code = yield from _answers(request)
        stack = dump.read_text(encoding="ascii", errors="replace")
    if code is None:
        return
    Console(stderr=True).show_cursor()  # a progress line that was cut short leaves it hidden
    late = code == "late" or stack.startswith("Timeout")
    ending = f"It did not finish within {timeout:g} s. --timeout allows more." if late else _ending(code)
    raise Stopped("\n".join([ending, *where_it_stood(stack)]))


def _answers(request: Request) -> Any:
    """Yields the job's items. Returns None if it finished, and otherwise its exit code or "late"."""
    sent = pickle.dumps(request)
    server, finished, wait, reusable = _server(), False, float(START), False
    failure = None
    try:
        assert server.process.stdin
        with contextlib.suppress(OSError):  # a server that has died says so below
            server.process.stdin.write(sent)
            server.process.stdin.flush()
        while "exit" not in (message := server.messages.get(timeout=wait)):
            wait, finished = request.timeout + GRACE, "finished" in message
            failure = message.get("failed")
            if "item" in message:
                yield message["item"]
        reusable = "ready" in message
        if failure := failure or message.get("failed"):
            raise Stopped(f"transformer-spec itself failed. This says nothing about your module.\n{failure}")
        return None if finished else message["exit"]
    except queue.Empty:
        return "late"
    finally:
        BUSY.remove(server)
        if reusable:
            IDLE.append(server)
        else:
            _stop(server)


def cores() -> int:
    """Those that this process may use, within a container's limit."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in CPU_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            quota, period = (int(word) for file in files for word in Path(file).read_text(encoding="ascii").split())
            return min(allowed, math.ceil(quota / period)) if quota > 0 else allowed
    return allowed


def _server() -> Server:
    try:
        server = IDLE.pop()
    except IndexError:
        # -P keeps the current folder off the path, or a tokenize.py there would replace the library's.
        command = [sys.executable, "-P", "-c", f"from {__package__}.server import serve; serve()"]
        server = Server(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE), queue.Queue())
        threading.Thread(target=_listen, args=(server,), daemon=True).start()
    BUSY.append(server)
    return server


def _listen(server: Server) -> None:
    assert server.process.stdout
    with server.process.stdout as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # a job may die in the middle of a line
                server.messages.put(json.loads(line))
    server.messages.put({"exit": server.process.wait()})


def _stop(server: Server) -> None:
    server.process.kill()
    assert server.process.stdin
    with contextlib.suppress(OSError):
        server.process.stdin.close()  # which ends its job
    server.process.wait()


@atexit.register
def stop_all() -> None:
    """Ends every job and every server."""
    for server in [*BUSY, *IDLE]:
        _stop(server)
    IDLE.clear()


def _ending(code: int) -> str:
    if code < 0:
        return f"Its process was killed by signal {-code} ({signal.strsignal(-code)})."
    return f"Its process exited with code {code}."

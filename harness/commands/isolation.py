"""Run a stranger's code in a process of its own, so that a crash, a hang or a patched torch touches nothing else."""

import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from rich.console import Console

# A fork server imports torch once for all targets. Windows has none.
if sys.platform == "win32":
    CONTEXT = multiprocessing.get_context("spawn")
else:
    CONTEXT = multiprocessing.get_context("forkserver")


class Stopped(Exception):
    """The process died or ran out of time."""


def isolated(job: str, *arguments: Any, timeout: float) -> Iterator[Any]:
    """What the generator `module:function` yields, as JSON. It has `timeout` seconds for each item."""
    CONTEXT.set_forkserver_preload([job.partition(":")[0]])
    receiver, sender = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_work, args=(sender, job, arguments))
    with receiver:
        with sender:
            process.start()
        try:
            while receiver.poll(timeout):
                if not (message := receiver.recv_bytes()):
                    return
                yield json.loads(message)
            raise Stopped(f"It did not finish within {timeout:g} s. --timeout allows more.")
        except EOFError:
            process.join(timeout)
            raise Stopped(f"Its process {_ending(process.exitcode or 0)}.") from None
        finally:
            process.kill()
            process.join()
            Console(stderr=True).show_cursor()  # a progress line that was cut short leaves it hidden


def _ending(code: int) -> str:
    return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"


def _work(sender: Connection, job: str, arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the command's to handle
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # stdout is the report's
    sys.stdout = sys.stderr
    del sys.argv[1:]  # a script that parses its arguments must not get ours
    sys.dont_write_bytecode = True
    for message in pkgutil.resolve_name(job)(*arguments):
        sender.send_bytes(json.dumps(message).encode())
    sender.send_bytes(b"")


def _leave_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)

"""The process behind `isolated`. It reads requests from its standard input, and answers in lines of JSON.

On Linux it imports torch once and forks for each job. Elsewhere forking is unsafe or absent, so it does one job itself.
"""

import contextlib
import faulthandler
import gc
import importlib
import json
import os
import pickle
import pkgutil
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TextIO

FORKS = sys.platform == "linux"
OURS = __name__.partition(".")[0]
STACK = "stack"  # the file in the scratch folder that gets the stack of a job that hangs or crashes


@dataclass(frozen=True)
class Request:
    job: str
    arguments: tuple[Any, ...]
    timeout: float
    scratch: str
    outputs: Sequence[str]  # the other folders that it may write to
    folder: str
    path: list[str]
    environment: dict[str, str]
    alone: bool


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the command's to handle
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # stdout is the report's
    sys.stdout = sys.stderr
    while requests.peek():
        request: Request = pickle.load(requests)  # from the command itself, never from a file
        try:
            _preload(request.job)
        except Exception as error:
            _answer(answers, failed=_cause(error), exit=2)
            return
        gc.freeze()  # or each job's collector would walk, and so copy, all of torch
        if not (child := os.fork() if FORKS else 0):
            _work(request, requests.fileno(), answers)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with contextlib.suppress(OSError):  # it has left no process behind
            os.killpg(child, signal.SIGKILL)
        _answer(answers, exit=code, ready=True)


def _preload(job: str) -> None:
    """Once for all jobs, and before a user's file can shadow anything."""
    from .confining import confine, diverting  # noqa: F401

    list(diverting.installed())
    if job.startswith(f"{OURS}."):
        importlib.import_module(job.partition(":")[0])


def _cause(error: BaseException) -> str:
    """Of a failure that the job's own code did not answer for."""
    traceback.print_exception(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error}\nAt {last.filename}:{last.lineno}"


def _work(request: Request, requests: int, answers: TextIO) -> NoReturn:
    try:
        if FORKS:
            os.setpgid(0, 0)  # so that whatever it starts can be ended with it
        _settle(request)
        threading.Thread(target=_leave_with_the_command, args=(requests,), daemon=True).start()
        dump = os.open(os.path.join(request.scratch, STACK), os.O_WRONLY)
        faulthandler.enable(dump)
        _answer(answers, started=True)
        faulthandler.dump_traceback_later(request.timeout, file=dump, exit=True)
        for item in pkgutil.resolve_name(request.job)(*request.arguments):
            _answer(answers, item=item)
            faulthandler.dump_traceback_later(request.timeout, file=dump, exit=True)
        sys.stderr.flush()
        _answer(answers, finished=True)
    except BaseException as error:
        _answer(answers, failed=_cause(error))
        os._exit(2)
    os._exit(0)


def _settle(request: Request) -> None:
    """Take on the command's surroundings as they are now."""
    from .confining.confine import confine

    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    sys.path[:] = request.path
    sys.dont_write_bytecode = True
    confine(request.scratch, request.outputs)
    if not request.alone:
        os.environ["TERM"] = "dumb"
        importlib.import_module("torch").set_num_threads(1)


def _answer(answers: TextIO, **message: Any) -> None:
    print(f"\n{json.dumps(message)}", file=answers, flush=True)  # on a fresh line, whatever a dying job left


def _leave_with_the_command(requests: int) -> None:
    os.read(requests, 1)  # nothing is sent during a job, so this returns only when the command has gone
    if FORKS:
        os.killpg(0, signal.SIGKILL)
    os._exit(2)

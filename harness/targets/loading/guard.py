"""Stop code that was only meant to define or build a model when it turns to anything else.

This spares the user's time. Their files are `confining`'s to guard.
"""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any
from unittest import mock

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

MOST_PARAMETERS = 60_000_000
STARTS_A_PROGRAM = "os.system", "os.exec", "os.fork", "os.posix_spawn", "subprocess.Popen"
DOINGS = {  # by Python's audit events
    "uses the network": "socket.connect socket.getaddrinfo socket.gethostbyname",
    "starts a program": " ".join(STARTS_A_PROGRAM),
    "loads a pickle": "pickle.find_class",
}
EVENTS = {event: doing for doing, events in DOINGS.items() for event in events.split()}
GUARDED = ContextVar("guarded", default=False)


class Refused(BaseException):
    """Not an Exception, so that no library catches it and tries again."""


class Strayed(Refused):
    """The code has turned to something else than building."""


@contextlib.contextmanager
def guarded(seconds: float = 0) -> Iterator[None]:
    """Raises Refused. `seconds` limits the CPU time, where the system can."""
    _listen()
    token = GUARDED.set(True)
    try:
        with _small(), _untrained(), _brief(seconds), silenced(), mock.patch("torch.compile", _uncompiled):
            yield
    finally:
        GUARDED.reset(token)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """What is built many times over would also print many times."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        yield


def _uncompiled(model: Any = None, **_: Any) -> Any:
    """The compiler would make its cache folder, and checks run eagerly."""
    return _uncompiled if model is None else model


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if GUARDED.get() and event in EVENTS and not in_a_librarys_import():
        raise Strayed(f"It {EVENTS[event]}, and was stopped.")


def in_a_librarys_import() -> bool:
    """Libraries fill caches and look for programs when they are imported."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_name != "run_users_code":
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return True
        frame = frame.f_back
    return False


def run_users_code(function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Marks the place on the stack where the user's code begins."""
    return function(*arguments, **keywords)


@contextlib.contextmanager
def _untrained() -> Iterator[None]:
    def stop(*_: object, **__: object) -> None:
        raise Strayed("It trains, and was stopped.")

    with mock.patch("torch.autograd.backward", stop), register_optimizer_step_pre_hook(stop):
        yield


@contextlib.contextmanager
def _small() -> Iterator[None]:
    """A parameter is registered before it is filled, so one that is too large has cost nothing yet."""
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        sizes[id(parameter)] = 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
        if sum(sizes.values()) > MOST_PARAMETERS:
            raise Refused(f"It has over {MOST_PARAMETERS:,} parameters, and no way to shrink it was found.")

    with register_module_parameter_registration_hook(count):
        yield


@contextlib.contextmanager
def _brief(seconds: float) -> Iterator[None]:
    if not seconds or sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        yield
        return

    def stop(*_: object) -> None:
        if not in_a_librarys_import():
            raise Refused(f"It computed for more than {seconds:g} s, and was stopped.")

    handler = signal.signal(signal.SIGPROF, stop)
    timer = signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, *timer)
        signal.signal(signal.SIGPROF, handler)

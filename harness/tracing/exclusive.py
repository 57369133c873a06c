"""One call at a time, on the CPU, and an interrupt that is neither lost nor able to cut a clean-up short."""

import contextlib
import functools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

import torch

SWITCHES = {"__enter__", "__exit__", "enter_context"}  # where a context manager is half way in or out

_turn = threading.RLock()
_interrupts: list[BaseException] = []


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Other threads wait, since the default dtype, `sys.stdout` and the warning filters belong to the whole process."""
    with _turn, _watching_interrupts():
        is_on_cpu = torch.get_default_device().type == "cpu"
        with contextlib.nullcontext() if is_on_cpu else torch.device("cpu"):  # a device context slows every call
            yield


def raise_interrupt() -> None:
    """Raise the interrupt that had to wait, or that some code has swallowed."""
    if _interrupts:
        raise _interrupts[0]


@contextlib.contextmanager
def _watching_interrupts() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    is_watched = getattr(handler, "func", None) is _on_interrupt
    if is_watched or not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, functools.partial(_on_interrupt, handler))
    try:
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, handler)
            raise_interrupt()
        finally:
            _interrupts.clear()


def _on_interrupt(handler: Callable[[int, FrameType | None], object], number: int, frame: FrameType | None) -> None:
    """torch pops and pushes its function modes in context managers, so one that is cut short leaves a mode behind."""
    try:
        handler(number, frame)
    except BaseException as interrupt:
        _interrupts.append(interrupt)
        if not any(each.f_code.co_name in SWITCHES for each, _ in traceback.walk_stack(frame)):
            raise

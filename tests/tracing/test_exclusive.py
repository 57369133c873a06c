"""Threads and interrupts leave the process as it was."""

import contextlib
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from transformer_spec.tracing.borrow import borrow
from transformer_spec.tracing.ops import Widen


@pytest.fixture(autouse=True)
def interruptible():
    """A process that was started in the background ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def process():
    is_traced = torch.overrides.has_torch_function((torch.ones(1),))
    flags = torch.get_default_dtype(), torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()
    return is_traced, flags, sys.stdout, list(warnings.filters), signal.getsignal(signal.SIGINT)


def test_a_second_thread_waits_its_turn():
    before, entered = process(), threading.Event()

    def second():
        with borrow(nn.Identity()) as borrowed:
            entered.set()
            return borrowed.dtype

    with ThreadPoolExecutor(1) as pool:
        with borrow(nn.Linear(2, 2)), borrow(nn.Linear(2, 2)):
            other = pool.submit(second)
            assert not entered.wait(0.2)
        assert other.result() == torch.float32
    assert process() == before


def interrupted(work, moment):
    """Whether the work lasted until a real signal, sent as the function call numbered `moment` starts or returns."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        if event in ("call", "c_return") and (count := count + 1) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt as interrupt:
        return interrupt  # a notebook, too, keeps the traceback and so every frame
    finally:
        sys.setprofile(None)
    assert count < moment, "the interrupt was swallowed"
    return None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_at_any_moment_is_raised_and_leaves_nothing():
    module = nn.LayerNorm(2)

    def work():
        with borrow(module) as borrowed, Widen(), torch.no_grad():
            module(1 - torch.ones(2) ** 2)
            borrowed.reset()

    def state():
        return process(), module.training, module.weight.dtype, module.weight.data_ptr()

    work()
    before, moment = state(), 1
    while _kept := interrupted(work, moment):
        assert state() == before, moment
        moment += 1
    assert moment > 500


def test_a_swallowed_interrupt_is_raised_before_the_next_pass():
    reached = []
    with pytest.raises(KeyboardInterrupt), borrow(nn.Identity()) as borrowed:
        with contextlib.suppress(BaseException):
            signal.raise_signal(signal.SIGINT)
        reached.append("swallowed")
        borrowed.reset()
        reached.append("next pass")
    assert reached == ["swallowed"]


def test_a_handler_that_does_not_raise_is_respected():
    heard = []
    before = signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
    try:
        with borrow(nn.Identity()):
            signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGINT, before)
    assert heard == [signal.SIGINT]

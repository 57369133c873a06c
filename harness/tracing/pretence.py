"""Run the branch that code takes on a GPU, where the CPU can run it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from .ops import PRETENCE, Widen

ANSWERS = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}


@contextlib.contextmanager
def as_if_on_a_gpu() -> Iterator[None]:
    """The user's code is told that its tensors are on one, and whatever it puts there stays on the CPU."""
    before = PRETENCE.get()

    def answer(question: str, tensor: Tensor, truth: object) -> object:
        return ANSWERS.get(question, before(question, tensor, truth) if before else truth)

    token = PRETENCE.set(answer)
    try:
        with Widen():
            yield
    finally:
        PRETENCE.reset(token)

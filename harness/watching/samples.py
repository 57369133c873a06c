"""Cheap looks at large things: the user's line, a digest of a tensor, the objects that are alive."""

import gc
import hashlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from ..core.causes import Place
from ..targets.errors import is_users

ENTRIES = 2048  # of a tensor, that stand for it


def users_frames() -> Iterator[FrameType]:
    """The innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame.f_code.co_filename))


def users_line() -> Place:
    return next((Place("", frame.f_code.co_filename, frame.f_lineno) for frame in users_frames()), Place())


def is_plain(tensor: Tensor) -> bool:
    """As opposed to a shard, a sparse gradient or a quantised weight."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def sample(tensor: Tensor) -> Tensor:
    """A copy of evenly spaced entries."""
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // ENTRIES | 1].to("cpu", copy=True)


def digest(tensors: Iterable[Tensor]) -> str:
    whole = hashlib.sha256()
    for tensor in filter(is_plain, tensors):
        whole.update(sample(tensor).contiguous().view(torch.uint8).numpy().tobytes())
    return whole.hexdigest()[:16]


def alive(*kinds: type) -> list[Any]:
    """Whether they were made before the watch began or after."""
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]

"""Refuse bad arguments by name, before broadcasting turns them into wrong numbers."""

import torch
from torch import Tensor


def check_shape(name: str, tensor: Tensor, /, **axes: int | None) -> None:
    """Raise unless `tensor` has exactly these axes, in this order. An axis given as None may have any size."""
    if tensor.dim() == len(axes) and all(
        size is None or size == actual for size, actual in zip(axes.values(), tensor.shape, strict=False)
    ):
        return
    expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
    raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [{expected}]")


def check_mask(name: str, mask: Tensor | None, /, **axes: int | None) -> None:
    if mask is None:
        return
    # Code in the wild uses an integer 1 for "attend" as often as for "blocked", so neither is guessed.
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"{name} has dtype {mask.dtype}, expected bool (True = blocked) or float (added to the scores)")
    check_shape(name, mask, **axes)


def check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} is {size}, expected at least 1")

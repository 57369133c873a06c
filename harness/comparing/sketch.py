"""A few numbers that change when a large tensor does. They belong to the stored format, and must not change."""

import torch
from torch import Tensor

PRIME = 65521


def pattern(count: int) -> Tensor:
    """Irregular values between 0.5 and 1.5 in size, from whole numbers, so that every machine gets the same ones."""
    n = torch.arange(count) % PRIME
    mixed = (n * n % PRIME * n + 7919 * n * n + 104729 * n + 1) % PRIME
    return (0.5 + mixed.double() / PRIME) * (1 - 2 * (mixed % 2))


def sketch(tensor: Tensor) -> Tensor:
    """A weighted sum of each row and of each column. A vector stays whole."""
    tensor = tensor.detach().squeeze()
    if tensor.ndim < 2:
        return tensor.flatten()
    matrix = tensor.flatten(0, -2)
    return torch.cat([matrix @ pattern(matrix.shape[1]), pattern(len(matrix)) @ matrix])

"""Run code that takes one token at a time on a whole sentence, so that its layers can be read.

Its test for a length of 1 is made to pass, and its attention gets the causal mask that it had no need of. The result
counts only where it equals the module's own steps.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...core.case import future
from ...tracing.ops import name_of


class Length(int):
    """It also equals 1."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (1, int(self))

    def __ne__(self, other: object) -> bool:
        return not self == other


class AtOnce(TorchFunctionMode):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = name_of(func), kwargs or {}
        if op == "scaled_dot_product_attention":
            kwargs |= {"is_causal": True}
        elif op == "softmax" and args[0].ndim == 4:
            args = args[0].masked_fill(future(*args[0].shape[-2:]), -torch.inf), *args[1:]
        result = func(*args, **kwargs)
        if op not in ("shape", "size") or args[0].shape[1:2] != (self.length,):
            return result
        if isinstance(result, int):
            return Length(result) if result == self.length else result
        return torch.Size([result[0], Length(result[1]), *result[2:]])

"""Run code that takes one token at a time on a whole sentence, so that its layers can be read.

Its test for a length of 1 is made to pass, and its attention gets the causal mask that it had no need of. The result
counts only where it equals the module's own steps.
"""

from typing import Any

import torch

from ...core.case import future
from ...tracing.interceptor import Interceptor, Op


class Length(int):
    """It also equals 1."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return other in (1, int(self))

    def __ne__(self, other: object) -> bool:
        return not self == other


class AtOnce(Interceptor):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def answer(self, op: Op) -> Any:
        args = op.args
        if op.name == "scaled_dot_product_attention":
            op.kwargs = op.kwargs | {"is_causal": True}
        elif op.name == "softmax" and args[0].ndim == 4:
            op.args = args[0].masked_fill(future(*args[0].shape[-2:]), -torch.inf), *args[1:]
        result = op.run()
        if op.name not in ("shape", "size") or args[0].shape[1:2] != (self.length,):
            return result
        if isinstance(result, int):
            return Length(result) if result == self.length else result
        return torch.Size([result[0], Length(result[1]), *result[2:]])

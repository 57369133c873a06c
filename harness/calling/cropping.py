"""A front end that makes thousands of positions: the layers get only the first few, since scores grow as the square."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..tracing.ops import name_of

MANY, FEW = 1000, 17  # positions


class Crop(TorchFunctionMode):
    """A long sound is cut before its convolutions, and an image where its table of positions is added."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = name_of(func)
        if op == "conv1d" and args[0].size(-1) >= MANY and args[1].size(1) > 1:
            args = args[0][..., : 2 * FEW], *args[1:]
        if op == "add" and len(args) == 2 and all(isinstance(each, Tensor) and each.ndim in (2, 3) for each in args):
            lengths = [each.size(-2) for each in args]
            if max(lengths) >= MANY and min(lengths) > 1 and any(each.ndim == 2 or len(each) == 1 for each in args):
                args = [each[..., : FEW if min(lengths) >= MANY else min(lengths), :] for each in args]
        return func(*args, **kwargs or {})

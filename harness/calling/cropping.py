"""A front end that makes hundreds of positions: the layers get only the first few, since scores grow as the square."""

from typing import Any

from torch import Tensor, nn

from ..tracing.interceptor import Interceptor, Op

FEW = 17  # positions
LARGE = 10_000_000  # parameters


def too_many_for(module: nn.Module) -> int:
    """Positions."""
    size = sum(each.numel() for each in module.parameters() if not nn.parameter.is_lazy(each))
    return 150 if size > LARGE else 1000


class Crop(Interceptor):
    """A long sound is cut before its convolutions, and an image where its table of positions is added."""

    def __init__(self, many: int) -> None:
        super().__init__()
        self.many = many

    def answer(self, op: Op) -> Any:
        args = op.args
        if op.name == "conv1d" and args[0].size(-1) >= self.many and args[1].size(1) > 1:
            op.args = args[0][..., : 2 * FEW], *args[1:]
        if (
            op.name == "add"
            and len(args) == 2
            and all(isinstance(each, Tensor) and each.ndim in (2, 3) for each in args)
        ):
            lengths = [each.size(-2) for each in args]
            if (
                max(lengths) >= self.many
                and min(lengths) > 1
                and any(each.ndim == 2 or len(each) == 1 for each in args)
            ):
                op.args = tuple(each[..., : FEW if min(lengths) >= self.many else min(lengths), :] for each in args)
        return op.run()

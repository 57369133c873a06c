"""Run a pass so that it can be compared with another: no dropout, and no NaN from a query without keys."""

from typing import Any

import torch

from .ops import DROPOUTS, Widen, mapped, name_of
from .spelling import PACKED_ATTENTION

RANDOM = {"rand", "rand_like", "randn", "randn_like", "bernoulli", "uniform", "normal", "randint", "randperm", "rrelu"}
RANDOM |= {"exponential", "multinomial", "gumbel_softmax"}
WEIGHS = {"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


class Steady(Widen):
    pools_batch = False  # as a batch norm does in training

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = name_of(func)
        self.pools_batch |= op == "batch_norm"
        args, kwargs, _ = without_dropout(op, args, kwargs or {})
        result = super().__torch_function__(func, types, args, kwargs)
        return mapped(result, torch.Tensor, _without_nan) if op in WEIGHS else result


def _without_nan(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num() if x.sum().isnan() else x


def without_dropout(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any], bool]:
    """The call with its dropout rate set to zero, and whether it would have dropped anything."""
    if op in DROPOUTS:
        position, name = 1, "p"
        active = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
    elif op == "scaled_dot_product_attention":
        position, name, active = 4, "dropout_p", True
    elif op == "multi_head_attention_forward":
        position, name, active = list(PACKED_ATTENTION.parameters).index("dropout_p"), "dropout_p", True
    else:
        return args, kwargs, False
    if position < len(args):
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs, bool(active and args[position])
    return args, kwargs | {name: 0.0}, bool(active and kwargs.get(name))

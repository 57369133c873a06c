"""Run a pass so that it can be compared with another: no dropout, and no NaN from a query without keys."""

from typing import Any

import torch

from .interceptor import Op
from .ops import DROPOUTS, Widen, mapped
from .spelling import PACKED_ATTENTION

RANDOM = {"rand", "rand_like", "randn", "randn_like", "bernoulli", "uniform", "normal", "randint", "randperm", "rrelu"}
RANDOM |= {"exponential", "multinomial", "gumbel_softmax"}
WEIGHS = {"softmax", "scaled_dot_product_attention", "multi_head_attention_forward"}


class Steady(Widen):
    pools_batch = False  # as a batch norm does in training

    def answer(self, op: Op) -> Any:
        self.pools_batch |= op.name == "batch_norm"
        switch_off_dropout(op)
        result = super().answer(op)
        return mapped(result, torch.Tensor, _without_nan) if op.name in WEIGHS else result


def _without_nan(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num() if x.sum().isnan() else x


def switch_off_dropout(op: Op) -> bool:
    """Set the call's dropout rate to zero. True if it would have dropped anything."""
    args, kwargs = op.args, op.kwargs
    if op.name in DROPOUTS:
        position, name = 1, "p"
        active = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
    elif op.name == "scaled_dot_product_attention":
        position, name, active = 4, "dropout_p", True
    elif op.name == "multi_head_attention_forward":
        position, name, active = list(PACKED_ATTENTION.parameters).index("dropout_p"), "dropout_p", True
    else:
        return False
    if position < len(args):
        op.args = *args[:position], 0.0, *args[position + 1 :]
        return bool(active and args[position])
    op.kwargs = kwargs | {name: 0.0}
    return bool(active and kwargs.get(name))

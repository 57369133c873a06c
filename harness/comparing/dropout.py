"""How much a module drops in training, as one number that does not depend on how the dropout is written."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..tracing.borrow import Borrowed, training
from ..tracing.interceptor import Op
from ..tracing.ops import DROPOUTS, REFUSALS, Widen
from ..tracing.spelling import PACKED_ATTENTION
from ..tracing.steady import RANDOM


class Tally(Widen):
    dropped = 0.0

    def answer(self, op: Op) -> Any:
        self.dropped += _dropped(op.name, op.args, op.kwargs)
        return super().answer(op)


def _dropped(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    if op in DROPOUTS:
        given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
        return float(given["p"] * given["input"].numel() * given.get("training", given.get("train", True)))
    if op == "scaled_dot_product_attention":
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p"), args, strict=False)) | kwargs
        return float(given.get("dropout_p", 0) * given["query"].shape[:-1].numel() * given["key"].shape[-2])
    if op == "multi_head_attention_forward":
        given = PACKED_ATTENTION.bind(*args, **kwargs).arguments
        weights = given["query"].shape[:-1].numel() * given["num_heads"] * len(given["key"])
        return float(given["dropout_p"] * weights * given.get("training", True))
    return math.nan if op in RANDOM else 0.0


def expected_drops(borrowed: Borrowed, call: Callable[[], object]) -> float | None:
    """The number of entries that one call drops on average. None if it draws its own random numbers, or fails."""
    try:
        with training(borrowed), torch.no_grad(), Tally() as tally:
            call()
    except REFUSALS:
        return None
    return None if math.isnan(tally.dropped) else float(tally.dropped)

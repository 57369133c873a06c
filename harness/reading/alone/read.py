"""Parts without weights that learners write first: a rotary function or table, and a mask builder."""

from ...calling.hints import Hints
from ...tracing.borrow import Borrowed
from .calls import Alone
from .mask import read_mask_builder
from .rotary import read_rotary_alone


def read_alone(borrowed: Borrowed, hints: Hints) -> Alone | None:
    has_weights = len(borrowed.parameters) > len(borrowed.frozen)
    if has_weights or hints.call or hints.example or hints.kind not in (None, "mask", "rotary"):
        return None
    return read_mask_builder(borrowed) or read_rotary_alone(borrowed)

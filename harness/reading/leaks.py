"""Whether something reaches an output that should not see it, and at which line it first does."""

import torch
from torch import Tensor

from ..core.case import Case
from ..core.causes import Cause, Place
from ..core.compare import EXACT, difference
from ..tracing.borrow import Borrowed
from ..tracing.graph import ancestors
from ..tracing.steady import Steady
from ..tracing.trace import Call, traced
from .parts.axes import canonical

READS_AHEAD = Cause(
    "call.sees-the-future",
    "{An output} depends on later positions, though the attention is causal.",
    "In a causal module, nothing may pass from a later position to an earlier one.",
    "Look for a mean, a shift, a convolution or a norm along the positions, or a mask that is not always applied.",
    explains=("declared.causal-ignored",),
)


def steadily(borrowed: Borrowed, call: Call, case: Case, fresh: bool = True) -> Tensor:
    """Without dropout, and with the same random numbers every time."""
    if fresh:
        borrowed.reset()
    torch.default_generator.manual_seed(0)
    with Steady():
        return call(case).detach()


def _ending(case: Case) -> int:
    return case.sizes.length * 3 // 4


def _with_other_ending(case: Case) -> Case:
    x, start = case.x, _ending(case)
    other = case.noise(x) if x.is_floating_point() else torch.where(x == x.max(), x.min(), x.max())
    return case.with_inputs(x=torch.cat([x[:, :start], other[:, start:]], 1))


def sees_the_future(borrowed: Borrowed, call: Call, case: Case, fresh: bool = True) -> bool:
    start = _ending(case)
    one, other = (steadily(borrowed, call, each, fresh) for each in (case, _with_other_ending(case)))
    if start == 0 or difference(other[:, :start].nan_to_num(), one[:, :start].nan_to_num()) <= 100 * EXACT:
        return False
    # A call in training may change the module, as when a router's bias is nudged. Then no two calls agree.
    return fresh or difference(steadily(borrowed, call, case, fresh).nan_to_num(), one.nan_to_num()) <= 100 * EXACT


def first_leak(borrowed: Borrowed, call: Call, case: Case) -> list[Place]:
    """The first call whose result differs before the positions at which the input was changed."""
    changed = _with_other_ending(case)
    same = (case.x == changed.x).reshape(*case.x.shape[:2], -1).all(-1)
    one, other = (traced(borrowed, call, each) for each in (case, changed))
    live = set(ancestors([one.output]))
    for before, after in zip(one.nodes, other.nodes, strict=False):
        if before in live and before.value.shape == after.value.shape and before.value.ndim == 3 and before.is_real:
            moved = canonical(before, case.sizes, value=(before.value - after.value).abs() > 1e-9)
            if moved is not None and moved.shape[:2] == same.shape and moved[same].any():
                return [before.place]
    return []

"""The ways in which a module depends on how it is run."""

from ..core.causes import Cause

CHECKPOINT = Cause(
    "gradient.checkpointing",
    "With activation checkpointing, {some parameters} get other gradients than without it.",
    "Checkpointing should only save memory.",
    "Bind the layer when the function is made, as in `checkpoint(layer, x)`, keep `preserve_rng_state`, and pass "
    "`use_reentrant=False`.",
)
DEVICE = Cause(
    "call.depends-on-the-device",
    "The branch that it takes on a GPU computes something else than the one for the CPU.",
    "The result should not depend on the device.",
    "Compare the masks and scales on both sides of the test of the device.",
)

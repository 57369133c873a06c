"""The ways in which a loss goes wrong."""

from ...core.causes import Cause

SHOULD = "The loss should be the mean of -log softmax(logits at t)[token at t + 1] over the labels that count."


def _cause(id: str, does: str, fix: str) -> Cause:
    return Cause(f"loss.{id}", does, SHOULD, fix)


SHIFT = _cause(
    "shift",
    "The logits at each position are scored against {another token than the next}.",
    "Pair `logits[:, :-1]` with `ids[:, 1:]`, in one place only.",
)
PROBABILITIES = _cause(
    "from-probabilities",
    "The cross-entropy is given probabilities, and takes their softmax again.",
    "Pass the logits to `cross_entropy`.",
)
NO_LOG_SOFTMAX = _cause(
    "not-log-probabilities",
    "The loss is the negative mean of {something else than log-probabilities}.",
    "Use `cross_entropy` on logits, or `nll_loss` on `log_softmax(logits, -1)`.",
)
SCRAMBLED = _cause(
    "scrambled",
    "Logits meet the labels of other positions: {the two are flattened in different orders}.",
    "Flatten both in the same order, and move the vocabulary axis with `transpose`, never with `view`.",
)
COUNT = _cause(
    "count",
    "The sum is divided by {another number than that of the labels that are scored}.",
    "Count the labels after the shift, and without the ignored ones.",
)
IGNORED = _cause(
    "ignored-labels",
    "Ignored labels {are not left out of the sum}.",
    "Shift the mask with the labels, and apply it to every term. `cross_entropy(ignore_index=...)` does both.",
)
CHUNKS = _cause(
    "mean-of-chunks",
    "The loss is right on a few labels and not on many, as when chunks of unequal sizes are averaged.",
    "Sum over the chunks, and divide once by the count of labels.",
)
MASK_IGNORED = _cause(
    "mask-ignored",
    "Labels still count where {the loss's mask} is 0.",
    "Multiply each term by the mask, and divide by the mask's sum.",
)
DETACHED = Cause(
    "loss.gradient-detached",
    "The loss has the right value and the wrong gradient, so some weights do not learn from it.",
    "Its gradient should be that of the cross-entropy of its logits.",
    "Remove the `.detach()`, `.data` or `no_grad` on the way to the loss.",
)
CONSTANT = Cause(
    "loss.auxiliary-term-constant",
    "An auxiliary term of the loss is constant, so it trains nothing.",
    "Each term, such as one that balances experts, should have a gradient.",
    "Compute it from the router's probabilities over all experts, and do not detach it.",
)

"""The faults of an attention kernel, and what its clauses share."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ..calling.kernel import Kernel, Problem
from ..core.causes import Cause
from ..core.clause import NotRun
from ..tracing.ops import REFUSALS

EQUAL = "It should equal `scaled_dot_product_attention`, but for rounding."
BLIND = Cause(
    "kernel.ignores-the-scores",
    "Its result depends on neither the queries nor the keys.",
    EQUAL,
    "Weigh the values by the softmax of Q K^T.",
)
SCALE = Cause(
    "kernel.scale",
    "Scores are {not multiplied by the scale that is due}.",
    "They should be divided by the root of the head width, or multiplied by the scale that is given.",
    "Scale them once. Beside `exp2`, the scale also needs log2(e).",
    explains=("kernel.shapes",),
)
LAST_TILE = Cause(
    "kernel.last-tile",
    "It is wrong {from some length on}, where the last tile is not full.",
    EQUAL,
    "Round the number of tiles up, and set the scores of keys past the end to -inf.",
)
BETWEEN_TILES = Cause(
    "kernel.between-tiles",
    "It is wrong {from some length on}, on whole tiles too.",
    EQUAL,
    "Rescale both the running sum and the result when the maximum rises, and mask by positions in the whole input.",
)
ROUNDS = Cause(
    "kernel.low-precision",
    "Its result is {far less exact than its dtype allows}.",
    EQUAL,
    "Keep the scores and the weights in the dtype of the inputs, or a wider one.",
)
EXTREME = Cause(
    "kernel.extreme-scores",
    "Its softmax is wrong {on very large or very negative scores}.",
    EQUAL,
    "Subtract the running maximum, start it at -inf, and keep it at -inf after a tile that is all masked.",
)
ARGUMENT = Cause(
    "kernel.mask",
    "It hides the wrong keys {under its causal flag, its window or its mask}.",
    "It should hide the same keys at every length, and give no NaN where a whole tile is hidden.",
    "Compare positions in the whole input, and skip only tiles in which every key is hidden.",
)
UNEQUAL = Cause(
    "kernel.unequal-lengths",
    "It is wrong {with other numbers of queries and keys}.",
    "It should equal torch there too, or refuse. A causal mask may start at either end.",
    "Take the keys' length from K.",
)
SELF_ONLY = Cause(
    "kernel.equal-lengths-only",
    "It serves self-attention only: given more keys than queries, it reads the first ones and does not raise.",
    "That is harmless until it is used with a cache, or for cross-attention.",
    "Take the keys' length from K, or assert that the two are equal.",
    "note",
)
BIAS_SCALED = Cause(
    "kernel.bias-scaled",
    "An additive mask is scaled along with the scores, which changes every finite bias.",
    EQUAL,
    "Add it after the scale.",
)
LOG_SUM = Cause(
    "kernel.log-sum",
    "Its output is right, and the log-sum-exp that it returns beside it is not.",
    "It should be the log of the sum of each query's exponentials, in one base throughout.",
    "Return `maximum + log(sum)`. Beside `exp2`, that is `log2`.",
)
SHAPES = Cause(
    "kernel.shapes",
    "It is wrong {with other numbers of rows, heads or features}.",
    EQUAL,
    "Take each size and each stride from the tensor that it belongs to. Query head h reads key head h // group.",
)
DOCUMENTS = Cause(
    "kernel.documents-mix",
    "A packed document does not give what it gives alone.",
    "Each query should see the keys of its own document.",
    "Mask by both ends of the document, in every tile.",
)
STRIDES = Cause(
    "kernel.strides",
    "It assumes that {its tensors} lie contiguously in memory.",
    "A view should give what its copy gives.",
    "Use the strides, or call `.contiguous()` first.",
)
GRADIENT = Cause(
    "kernel.backward",
    "The forward pass is right, and {a gradient is wrong}.",
    "Each gradient should equal that of torch in float64.",
    "dS = P (dP - rowsum(dO O)), under the forward pass's mask. Both dq and dk carry the scale.",
)
STATE = Cause(
    "kernel.leaves-a-trace",
    "A call {changes its inputs, or a later call's result}.",
    "It should leave its inputs alone, and repeat.",
    "Compute into new tensors, and keep none between calls.",
)
HALF = Cause(
    "kernel.half-precision",
    "In float16 it is {far less exact than plain attention}.",
    "It should stay near plain attention in that dtype.",
    "Keep the maximum, the sum and the result in float32.",
)
OWN_WINDOW = Cause(
    "kernel.window",
    "Each query sees {only the nearest} keys.",
    "A window is a design.",
    "Nothing to change.",
    "variant",
)
UNREAD = Cause(
    "unchecked.kernel",
    "{An argument of it} was tried and not understood.",
    "A pass should cover each way of hiding keys.",
    "Test it yourself, and pass `allow=['unchecked.kernel']` to gate on the rest.",
    "note",
    blocks=True,
)


def error_of(kernel: Kernel, problem: Problem) -> float | None:
    """None if it refuses the problem, which is its right."""
    try:
        return kernel.error(problem)
    except REFUSALS:
        return None


def first_wrong(kernel: Kernel, problems: Iterable[Problem]) -> tuple[Problem, float] | None:
    errors = ((problem, error_of(kernel, problem)) for problem in problems)
    runs = False
    for problem, error in errors:
        runs |= error is not None
        if error:
            return problem, error
    if not runs:
        raise NotRun("it refuses such inputs")
    return None


def problems(kernel: Kernel, lengths: Iterable[int], keys: int = 0, **options: Any) -> Iterator[Problem]:
    """Each with its causal flag both ways, if it has one."""
    flags = [options.pop("causal")] if "causal" in options else [False, *[True] * kernel.takes("causal")]
    for length in lengths:
        problem = Problem.of(length, keys, **{"width": kernel.width} | options)
        yield from (replace(problem, causal=causal) for causal in flags)


def observed(problem: Problem, error: float) -> str:
    batch, heads, queries, width = problem.q.shape
    shape = f"{queries} queries and {problem.k.size(2)} keys, batch {batch}, heads {heads}, width {width}"
    options = {
        f"{problem.k.size(1)} key heads": problem.k.size(1) != heads,
        f"scale {problem.scale}": problem.scale,
        f"window {problem.window}": problem.window,
        "a mask": problem.mask is not None,
        "packed": problem.documents,
        "causal": problem.causal,
    }
    gap = "is not finite" if error == float("inf") else f"is off by {error:.2g} of its largest entry"
    return f"Observed with {', '.join([shape, *filter(options.get, options)])}: the result {gap}."

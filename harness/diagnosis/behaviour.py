"""Causes that lie in how a module behaves rather than in its arithmetic. Each comes with what was observed."""

from collections.abc import Callable, Iterator, Sequence
from traceback import walk_tb

import torch
from torch import Tensor

from ..core.case import Case
from ..core.causes import Cause, Finding
from ..core.compare import EXACT, difference
from ..parts.cuts import Cuts, Sublayer
from ..parts.projection import canonical
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, RESHAPES, describe, in_place, place_of
from ..tracing.trace import Node, Trace, ancestors, replay
from .connections import SCRAMBLED

Call = Callable[[Case], Tensor]
RANDOM = {"rand", "rand_like", "randn", "randn_like", "bernoulli", "uniform", "normal"}

IN_EVAL = Cause(
    "dropout.in-eval",
    "Dropout stays on in eval mode, so the same input gives different outputs.",
    "It should act in training only.",
    "Pass `training=self.training` to `F.dropout`, and build `nn.Dropout` in `__init__`.",
    explains=("unexplained", "unchecked.unreadable", "unchecked.other-design"),
)
STATE = Cause(
    "call.state-kept",
    "A call leaves state in the module, and a later call {}.",
    "The same input should give the same output, whatever came before.",
    "Keep caches in an argument, or clear them at the start of each call.",
)
IN_PLACE = Cause(
    "call.changes-its-input",
    "The caller's tensor is changed in place.",
    "A call should leave its inputs as they were.",
    "Write `x = x + y` for `x += y`, and use the out-of-place form of the operation.",
    explains=("gradient.backward-fails",),
)
DETACHED = Cause(
    "gradient.detached",
    "A value that the output depends on is cut off from the backward pass.",
    "Gradients should flow along every path.",
    "Remove the `.detach()`, `.data` or `no_grad`.",
)
THROWN_AWAY = Cause(
    "mask.fill-thrown-away",
    "The result of `masked_fill` is thrown away, so nothing is masked.",
    "The masked scores should go into the softmax.",
    "Write `scores = scores.masked_fill(...)`.",
    explains=("mask.ignored", "mask.causal-missing", "mask.padding-unmasked"),
)
EQUAL_LENGTHS = Cause(
    "attention.equal-lengths",
    "It crashes when queries and keys differ in length.",
    "Cross-attention should take keys of any length.",
    "Reshape keys and values with their own length.",
)
ONE_ROW = Cause(
    "call.batch-of-one",
    "It crashes on a batch of one row.",
    "Any batch size should work.",
    "Give `squeeze` its axis, and take the batch size from the input.",
)


def same(one: Trace, other: Trace) -> bool:
    return difference(one.output.value, other.output.value) <= EXACT


def seeded(borrowed: Borrowed, call: Call, case: Case, seed: int = 0, fresh: bool = True) -> Trace:
    torch.default_generator.manual_seed(seed)
    return Trace(borrowed, call, case, fresh)


def draws(trace: Trace) -> list[Node]:
    """Random numbers that are drawn by hand and reach the output."""
    return [node for node in ancestors([trace.output]) if node.op in RANDOM]


def dropout_in_eval(trace: Trace) -> Iterator[Finding]:
    live = set(ancestors([trace.output]))
    if active := [node for node in trace.dropouts if node in live] + draws(trace):
        evidence = f"Observed: in eval mode, `{active[0].op}` runs and its result reaches the output."
        yield IN_EVAL.seen("", evidence, dict.fromkeys(node.place for node in active))


def state_kept(borrowed: Borrowed, call: Call, case: Case, other: Case) -> Iterator[Finding]:
    alone = seeded(borrowed, call, case)
    seeded(borrowed, call, other)
    try:
        later = seeded(borrowed, call, case, fresh=False)
    except REFUSALS as error:
        yield STATE.seen("crashes", f"Observed: the second call raises {describe(error)}", [place_of(error)])
        return
    if not same(alone, later):
        pairs = zip(alone.nodes, later.nodes, strict=False)
        first = next(
            (b for a, b in pairs if b.op and (a.op != b.op or not torch.equal(a.value, b.value))), later.output
        )
        gap = difference(later.output.value, alone.output.value)
        yield STATE.seen(
            "gives another result",
            f"Observed: after a call on other inputs, the output moves by {gap:.2g}.",
            [first.place],
        )


def input_changed(borrowed: Borrowed, call: Call, case: Case) -> Iterator[Finding]:
    given = case.map_inputs(torch.clone)
    with torch.no_grad():
        trace = Trace(borrowed, lambda _: call(given), case)
    if changed := [stream for stream, x in case.inputs.items() if not torch.equal(given.inputs[stream], x)]:
        shapes = [sorted(case.inputs[stream].shape) for stream in changed]
        writes = [
            n.place for n in trace.nodes if n.function and in_place(n.function) and sorted(n.value.shape) in shapes
        ]
        yield IN_PLACE.seen("", f"Observed: `{changed[0]}` holds other values after the call.", writes[:1])


def detached(trace: Trace, frozen: Sequence[Tensor]) -> Iterator[Finding]:
    """A cut does no harm where the value is immaterial, like the maximum that steadies a softmax."""
    generator = torch.Generator().manual_seed(0)
    for node in ancestors([trace.output]):
        if node.tracked or not node.value.is_floating_point() or not any(parent.tracked for parent in node.parents):
            continue
        held = [each.parameter for each in ancestors([node]) if each.parameter is not None]
        if node.streams or set(map(id, held)) - set(map(id, frozen)):
            nudged = node.value + 1e-3 * torch.randn(node.value.shape, generator=generator)
            if difference(replay(trace.output, {node: nudged}), trace.output.value) > 1e-9:
                yield DETACHED.seen("", "Observed: changing it moves the output, yet it has no gradient.", [node.place])
                return


def fill_thrown_away(trace: Trace) -> Iterator[Finding]:
    read = {parent for node in trace.nodes for parent in node.parents}
    weighed = set(ancestors(node for node in trace.nodes if node.op == "softmax"))
    for node in trace.nodes:
        returns = node.op == "masked_fill" and node.function and not in_place(node.function)
        if returns and node not in read and node.parents[0].streams and node.parents[0] in weighed:
            yield THROWN_AWAY.seen("", "Observed: no later operation reads it.", [node.place])


def scrambled(trace: Trace, cuts: Cuts) -> Iterator[Finding]:
    sizes, inside = trace.case.sizes, [cut.core for cut in cuts.stages if isinstance(cut, Sublayer) and cut.attends]
    attending = {node.place for core in inside for node in core}
    for node in ancestors([trace.output]):
        if node.op not in RESHAPES or not node.streams or node.place in attending or sizes.batch == 1:
            continue
        (before, *_), shape = node.parents, node.value.shape
        lengths = (sizes.length, sizes.memory_length)
        swaps = {(a, b) for length in lengths for a, b in ((sizes.batch, length), (length, sizes.batch))}
        mixed = before.value.shape[:2] in swaps and shape[:1] == before.value.shape[1:2]
        axes = [[size for size in each if size > 1] for each in (before.value.shape, shape)]
        mixed |= axes[0] != axes[1] and sorted(axes[0]) == sorted(axes[1])
        if not mixed and shape[-1:] == before.value.shape[-1:] and shape[:2] in swaps:
            old, new = canonical(before, sizes), canonical(node, sizes)
            mixed = old is not None and new is not None and old.shape == new.shape and not torch.equal(old, new)
        if mixed:
            evidence = "Observed: it moves vectors to other rows and positions."
            yield SCRAMBLED.seen(f"{list(before.value.shape)} to {list(shape)}", evidence, [node.place])


def crash(
    borrowed: Borrowed, cause: Cause, call: Call, case: Case, inside: set[str] | None = None
) -> Iterator[Finding]:
    """With `inside`, only a crash in one of those submodules counts."""
    try:
        Trace(borrowed, call, case)
    except REFUSALS as error:
        callers = (frame.f_locals.get("self") for frame, _ in walk_tb(error.__traceback__))
        if inside is not None and not any(borrowed.paths.get(id(each)) in inside for each in callers):
            return
        shapes = " and ".join(str(list(x.shape)) for x in case.inputs.values())
        yield cause.seen("", f"Observed on {shapes}: {describe(error)}", [place_of(error)])

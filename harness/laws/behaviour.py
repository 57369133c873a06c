"""Causes that lie in how a module behaves rather than in its arithmetic. Each comes with what was observed."""

from collections.abc import Iterator

import torch

from ..core.case import Case
from ..core.causes import Cause, Finding, Place
from ..core.compare import EXACT, difference
from ..tracing.borrow import Borrowed
from ..tracing.graph import Node, ancestors, descendants
from ..tracing.interceptor import in_place
from ..tracing.ops import KEEPS_VALUES, REFUSALS, describe, place_of
from ..tracing.steady import RANDOM
from ..tracing.trace import Call, Trace, traced

SORTS = "argsort", "sort", "topk"

IN_EVAL = Cause(
    "dropout.in-eval",
    "Dropout stays on in eval mode, so the same input gives different outputs.",
    "It should act in training only.",
    "Pass `training=self.training` to `F.dropout`, and build `nn.Dropout` in `__init__`.",
    explains=("unexplained", "unchecked.unreadable", "unchecked.other-design"),
)
PICKS_AT_RANDOM = Cause(
    "unchecked.random",
    "It picks positions at random, in eval mode too, so no two calls can be compared.",
    "That may be meant, as in a masked autoencoder.",
    "Check the part that follows the choice, or pass an `example=` that fixes it.",
    "note",
    blocks=True,
)
STATE = Cause(
    "call.state-kept",
    "A call leaves state in the module, and a later call {gives another result}.",
    "The same input should give the same output, whatever came before.",
    "Keep caches in an argument, or clear them at the start of each call.",
)
UNREPEATABLE = Cause(
    "call.does-not-repeat",
    "In eval mode, the same input gives different outputs.",
    "Dropout should act in training only, and a call should leave no state behind.",
    "Pass `training=self.training` to `F.dropout`, and clear caches at the start of each call.",
)
IN_PLACE = Cause(
    "call.changes-its-input",
    "The caller's tensor is changed in place.",
    "A call should leave its inputs as they were.",
    "Write `x = x + y` for `x += y`, and use the out-of-place form of the operation.",
    explains=("gradient.backward-fails",),
)
THROWN_AWAY = Cause(
    "mask.fill-thrown-away",
    "The result of `masked_fill` is thrown away, so nothing is masked.",
    "The masked scores should go into the softmax.",
    "Write `scores = scores.masked_fill(...)`.",
    explains=("mask.ignored", "mask.causal-missing", "mask.padding-unmasked"),
)


def same(one: Trace, other: Trace) -> bool:
    return difference(one.output.value, other.output.value) <= EXACT


def seeded(borrowed: Borrowed, call: Call, case: Case, seed: int = 0, fresh: bool = True) -> Trace:
    torch.default_generator.manual_seed(seed)
    return traced(borrowed, call, case, fresh)


def draws(trace: Trace) -> list[Node]:
    """Random numbers that the module draws by hand and that reach the output. What our own call draws has no place."""
    return [node for node in ancestors([trace.output]) if node.op in RANDOM and node.place != Place()]


def random_picks(trace: Trace) -> Iterator[Finding]:
    """Draws that become indices. Those of a dropout become factors."""
    for draw in draws(trace):
        made = descendants([draw], lambda node: node.op in RANDOM | KEEPS_VALUES)
        if draw.op in ("multinomial", "randperm") or any(each.op in SORTS for node in made for each in node.children):
            yield PICKS_AT_RANDOM.seen("", "", [draw.place])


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
        trace = traced(borrowed, lambda _: call(given), case)
    if changed := [stream for stream, x in case.inputs.items() if not torch.equal(given.inputs[stream], x)]:
        shapes = [sorted(case.inputs[stream].shape) for stream in changed]
        writes = [
            n.place for n in trace.nodes if n.function and in_place(n.function) and sorted(n.value.shape) in shapes
        ]
        yield IN_PLACE.seen("", f"Observed: `{changed[0]}` holds other values after the call.", writes[:1])


def fill_thrown_away(trace: Trace) -> Iterator[Finding]:
    read = {parent for node in trace.nodes for parent in node.parents}
    weighed = set(ancestors(node for node in trace.nodes if node.op == "softmax"))
    for node in trace.nodes:
        returns = node.op == "masked_fill" and node.function and not in_place(node.function)
        if returns and node not in read and node.parents[0].streams and node.parents[0] in weighed:
            yield THROWN_AWAY.seen("", "Observed: no later operation reads it.", [node.place])

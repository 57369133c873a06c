"""What stands around the layers: where a positional table is kept, and what the head does with its logits."""

from collections.abc import Iterator

from torch import Tensor

from ..calling.hints import submodules
from ..core.causes import Cause, Finding, Place
from ..tracing.borrow import Borrowed
from ..tracing.trace import Trace, ancestors
from ..wiring.ends import is_product

HEAD_AXIS = Cause(
    "head.softmax-axis",
    "The head's softmax runs over {}.",
    "It should run over the vocabulary.",
    "Take it with `dim=-1`, or return the logits.",
)
PROBABILITIES = Cause(
    "head.probabilities",
    "The model returns probabilities.",
    "`nn.CrossEntropyLoss` expects logits, and learns slowly from probabilities.",
    "Return the logits if that is the loss.",
    "note",
)
LEFT_BEHIND = Cause(
    "positions.plain-attribute",
    "The table `{}` is a plain attribute, which `to()` does not move.",
    "As a buffer it would follow the module to another device or type.",
    "Use `register_buffer`.",
    "note",
)


def head_softmax(trace: Trace) -> Iterator[Finding]:
    sizes, attending = trace.case.sizes, set(ancestors(filter(is_product, trace.nodes)))
    for node in ancestors([trace.output], lambda node: node not in attending):
        axis = node.argument(1, "dim") if node.op in ("softmax", "log_softmax") else None
        if isinstance(axis, int) and node.streams and node.value.numel() == trace.output.value.numel():
            over = {sizes.length: "the positions", sizes.batch: "the batch"}.get(node.value.shape[axis])
            if over and node.value.shape[axis] != trace.output.value.shape[-1]:
                yield HEAD_AXIS.seen(over, f"Observed: `dim={axis}` on shape {list(node.value.shape)}.", [node.place])
            elif node.op == "softmax":
                yield PROBABILITIES.seen("", "", [node.place])


def table_left_behind(borrowed: Borrowed, trace: Trace) -> Iterator[Finding]:
    read = {node.value.data_ptr() for node in ancestors([trace.output]) if not node.op}
    for module in submodules(borrowed.module):
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1 and value.data_ptr() in read:
                yield LEFT_BEHIND.seen(name, "", [Place(borrowed.paths[id(module)])])

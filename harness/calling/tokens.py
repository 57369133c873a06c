"""What a traced module does with token ids."""

import torch

from ..tracing.graph import Node
from ..tracing.trace import Trace

LOOKUPS = {"embedding", "getitem", "index_select"}
COMPARISONS = {"eq", "ne", "not_equal", "gt", "le"}


def lookup(trace: Trace, stream: str) -> Node | None:
    """The call that turns a stream's ids into rows of a table."""
    ids = trace.inputs[stream].value.flatten().sort().values
    for node in trace.nodes:
        if node.op in LOOKUPS and node.streams == {stream} and any(parent.weighty for parent in node.parents):
            index = next(parent for parent in node.parents if parent.streams)
            if torch.equal(index.value.flatten().sort().values, ids):
                return node
    return None


def compared_ids(trace: Trace, stream: str) -> list[int]:
    """The numbers that the module compares a stream's ids with."""
    found = []
    for node in trace.nodes:
        if node.streams == {stream} and not any(parent.value.is_floating_point() for parent in node.parents):
            others = [
                torch.as_tensor(getattr(each, "value", each)) for each in node.args[1:2] if node.op in COMPARISONS
            ]
            found += [int(each) for each in others if each.numel() == 1] + [0] * (node.op in ("bool", "sign"))
    return found

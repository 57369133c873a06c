"""An attention after the last layer, which makes one vector of all positions. It has a law, and no formula."""

import torch

from ...core.compare import COARSE, difference
from ...tracing.graph import Node, ancestors, between, descendants, piece
from ...tracing.ops import PRODUCTS
from ..parts.projection import is_weighted

TORCHS_OWN = "multi_head_attention_forward"


def attends(node: Node) -> bool:
    """A softmax of products that weighs something."""
    if node.op != "softmax":
        return False
    before = ancestors([node], _is_no_product)
    return any(parent.op in PRODUCTS for each in before for parent in each.parents) and bool(_weighted_sums(node))


def pools_soundly(softmax: Node, last: Node, rows: int) -> bool:
    """It weighs several positions, and two of them may change places in `last`, the result of the layers."""
    if softmax.within == TORCHS_OWN:
        return True
    axis, sums = int(len(last.value) == rows), _weighted_sums(softmax)
    order = torch.arange(last.value.size(axis))
    if len(order) < 3 or softmax not in between([last], sums) or bool((softmax.value == 1).all()):
        return False
    order[[-3, -2]] = order[[-2, -3]]
    swapped = piece([last], sums)(last.value.index_select(axis, order))
    return all(difference(one, other.value) <= COARSE for one, other in zip(swapped, sums, strict=True))


def _weighted_sums(softmax: Node) -> list[Node]:
    return [child for each in descendants([softmax], _is_no_product) for child in each.children if child.op in PRODUCTS]


def _is_no_product(node: Node) -> bool:
    return node.op not in PRODUCTS and not is_weighted(node)

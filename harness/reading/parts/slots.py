"""Find which entries of which parameters a traced weight is."""

import torch

from ...core.weights import Slot
from ...tracing.graph import Node, parameters_of, piece


def slot_of(node: Node) -> Slot:
    """Found by replaying the node's history on parameters that hold their own positions.

    A weight that is computed from parameters, rather than picked out of them, is held as it is now.
    """
    if node.parameter is not None:
        return Slot((node.parameter,))
    return _rows(node) or _picked(node) or Slot((node.value.clone(memory_format=torch.contiguous_format),))


def _rows(node: Node) -> Slot | None:
    """A range of rows shares its parameter's memory, which spares the replay."""
    roots = parameters_of(node)
    if len(roots) != 1 or (parameter := roots[0].parameter) is None or not (parameter.ndim and node.value.ndim):
        return None
    start, rest = divmod(node.value.data_ptr() - parameter.data_ptr(), parameter[0].nbytes)
    alike = node.value.shape[1:] == parameter.shape[1:] and node.value.stride() == parameter.stride()
    inside = not rest and 0 <= start <= len(parameter) - len(node.value)
    return Slot.rows(parameter, start, start + len(node.value)) if alike and inside else None


def _picked(node: Node) -> Slot | None:
    if not (roots := parameters_of(node)):
        return None
    history, count = piece(roots, [node]), sum(root.size for root in roots)
    offset = history.flat(torch.zeros(count))
    index = history.flat(torch.arange(1.0, count + 1)) - offset - 1
    # A pruned weight has zeros where its parameter has not, and writing them would be lost.
    if not bool(((index >= 0) & (index < count) & (offset == offset[0])).all()):
        return None
    parameters = tuple(root.parameter for root in roots if root.parameter is not None)
    slot = Slot(parameters, index.round().int().view(node.value.shape), float(offset[0]))
    return slot if torch.equal(slot.read(), node.value) else None


def vector_slot(node: Node, repeats: int = 1) -> Slot:
    slot = slot_of(node)
    return slot if len(slot.shape) == 1 == repeats else slot.arranged(lambda index: index.flatten().repeat(repeats))

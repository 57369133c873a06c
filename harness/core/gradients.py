"""Gradients as an optimiser would get them, without leaving any behind."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge


def gradients_of(output: Tensor, leaves: Sequence[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """A hand-written backward may run a backward pass of its own, which fills `.grad`. That counts too."""
    before = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        # Given tensors, torch would suspend the function mode that keeps a hand-written backward in float64.
        edges = [*map(get_gradient_edge, leaves)]
        if _reenters(output):
            torch.autograd.backward([get_gradient_edge(output)], [upstream])
            return [leaf.grad for leaf in leaves]
        returned = torch.autograd.grad([get_gradient_edge(output)], edges, [upstream], allow_unused=True)
        return [_sum(each, leaf.grad) for each, leaf in zip(returned, leaves, strict=True)]
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def _reenters(output: Tensor) -> bool:
    """Whether reentrant checkpointing takes part, which refuses `autograd.grad`."""
    seen, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


def _sum(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other

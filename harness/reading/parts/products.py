"""Any matmul or einsum of two tensors, as one batched product: left [n, i, e] by right [n, j, e] gives [n, i, j]."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...tracing.graph import Node
from ...tracing.ops import leaves

Labels = list[Hashable]


@dataclass(frozen=True)
class Product:
    node: Node
    operands: tuple[Node, Node]
    labels: tuple[Labels, Labels, Labels]  # of the axes of both operands and of the result

    @property
    def summed(self) -> Labels:
        left, right, result = self.labels
        return [label for label in left if label in right and label not in result]

    def summed_alone(self, side: int) -> Labels:
        """The axes of one operand that are added up with no partner in the other."""
        return [label for label in self.labels[side] if label not in self.labels[1 - side] + self.labels[2]]

    def size(self, label: Hashable) -> int:
        pairs = zip(self.operands, self.labels, strict=False)
        return max(node.value.shape[labels.index(label)] for node, labels in pairs if label in labels)

    def swapped(self) -> "Product":
        left, right, result = self.labels
        return Product(self.node, self.operands[::-1], (right, left, result))

    def indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """For left, right and the result in their batched shapes, the index of each entry in the flattened tensor."""
        left, right, result = self.labels
        batch = [label for label in result if label in left and label in right]
        rows, columns = ([each for each in result if each in own and each not in batch] for own in (left, right))
        return (
            self._arranged(self.operands[0], left, [batch, rows, self.summed]),
            self._arranged(self.operands[1], right, [batch, columns, self.summed]),
            self._arranged(self.node, result, [batch, rows, columns]),
        )

    def _arranged(self, node: Node, labels: Labels, groups: Sequence[Labels]) -> Tensor:
        index = torch.arange(node.size).view(node.value.shape).expand([self.size(label) for label in labels])
        index = index.permute([labels.index(label) for group in groups for label in group])
        return index.reshape([math.prod(map(self.size, group)) for group in groups])


def product_of(node: Node) -> Product | None:
    operands = list(leaves(node.args, Node))
    if len(operands) != 2:
        return None
    ranks = [each.value.ndim for each in operands]
    labels = _einsum_labels(node.args[0], ranks) if node.op == "einsum" else _matmul_labels(ranks)
    return Product(node, (operands[0], operands[1]), labels) if labels else None


def _matmul_labels(ranks: list[int]) -> tuple[Labels, Labels, Labels]:
    left, right = (_broadcast(rank - 2) for rank in ranks)
    rows, columns = ["row"] * (ranks[0] > 1), ["column"] * (ranks[1] > 1)
    return [*left, *rows, "sum"], [*right, "sum", *columns], [*max(left, right, key=len), *rows, *columns]


def _einsum_labels(equation: str, ranks: list[int]) -> tuple[Labels, Labels, Labels] | None:
    terms, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        return None

    def spelt(term: str, rank: int) -> Labels:
        before, dots, after = term.partition(".")
        return [*before, *_broadcast((rank - len(before + after)) * len(dots)), *after]

    left, right = map(spelt, terms.split(","), ranks)
    spare = max(sum(isinstance(label, int) for label in labels) for labels in (left, right))
    return left, right, spelt(result, len(result) - 1 + spare)


def _broadcast(count: int) -> Labels:
    """Axes that are matched from the right."""
    return list(range(-count, 0))

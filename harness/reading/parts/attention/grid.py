"""An attention's scores as one tensor [batch, head, query, key], however many calls and whatever shapes hold them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ....tracing.graph import Node, Piece, between, piece
from ....tracing.origins import carried
from ..flow import Flow
from ..part import Unknown
from .cut import Site

REDUCTIONS = {"max", "amax", "logsumexp", "sum"}
NORMALISERS = {"log_softmax", "exp", "exp2", "sigmoid"} | REDUCTIONS


@dataclass(frozen=True)
class Grid:
    nodes: Sequence[Node]
    labels: Sequence[Tensor]  # for each entry of each node: 1 + its index in the flattened grid, or 0
    shape: torch.Size

    def read(self, values: Sequence[Tensor], absent: float) -> Tensor:
        grid = torch.full((self.shape.numel() + 1,), absent)
        for labels, value in zip(self.labels, values, strict=True):
            grid[labels] = value
        return grid[1:].view(self.shape)

    def write(self, grid: Tensor, others: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Entries outside the grid, such as appended keys, come from `others` or else from the trace."""
        pairs = zip(self.labels, others or [node.value for node in self.nodes], strict=True)
        return [torch.where(labels > 0, grid.flatten()[labels - 1], other) for labels, other in pairs]

    def at(self, later: Sequence[Node]) -> "Grid":
        labels = carried({node: own.double() for node, own in zip(self.nodes, self.labels, strict=True)}, later)
        if labels is None:
            raise Unknown("scores that are mixed before they weigh the values")
        return Grid(later, [each.long() for each in labels], self.shape)


@dataclass(frozen=True)
class Weighing:
    """The way from the products to the weights, in two pieces that meet where the softmax begins."""

    products: Grid
    logits: Grid
    shares: Grid
    scoring: Piece
    normalising: Piece
    held: Sequence[Node]  # maxima that are taken out before a softmax, and are held at zero

    @property
    def is_in_blocks(self) -> bool:
        """Whether the scores of some pairs are never computed."""
        return sum(each.numel() for each in self.products.labels) < self.products.shape.numel()

    def logits_of(self, products: Tensor | float) -> Tensor:
        return self.logits.read(self._scored(products), -torch.inf)

    def shares_of(self, logits: Tensor) -> Tensor:
        return self.shares.read(
            self.normalising(*self.logits.write(logits, self._scored(0.0) if self.held else None)), 0.0
        )

    def _scored(self, products: Tensor | float) -> list[Tensor]:
        given = self.products.write(torch.as_tensor(products).expand(self.products.shape))
        return self.scoring(*given, *(torch.zeros_like(each.value) for each in self.held))

    def noise(self, seed: int = 0) -> Tensor:
        return torch.randn(self.products.shape, generator=torch.Generator().manual_seed(seed))


def weighing_of(flow: Flow, sites: Sequence[Site], labels: Sequence[Tensor], shape: torch.Size) -> Weighing:
    scores, shares = [site.score for site in sites], list(dict.fromkeys(site.shares for site in sites))
    logits = list(dict.fromkeys(_logits(flow, site) for site in sites))
    held = [node for node in between(scores, logits) if node.op in ("max", "amax") and _reduces(node)]
    products = Grid(scores, labels, shape)
    at_logits = products.at(logits)
    return Weighing(
        products, at_logits, at_logits.at(shares), piece([*scores, *held], logits), piece(logits, shares), held
    )


def _logits(flow: Flow, site: Site) -> Node:
    way = [node for node in between([site.score], [site.shares]) if node in flow.live]
    softmax = next((node for node in way if node.op == "softmax"), None)
    first = softmax or next((n for n in way if n.op in NORMALISERS and (n.op not in REDUCTIONS or _reduces(n))), None)
    logits = first.parents[0] if first else site.shares
    while logits.op in ("detach", "data") and not softmax:  # a maximum is often taken of a detached copy
        logits = logits.parents[0]
    return logits


def _reduces(node: Node) -> bool:
    return node.is_real and len(node.parents) == 1

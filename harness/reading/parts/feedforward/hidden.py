"""What stands between a feed-forward's first projections and its last, as a function that can be sampled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ....tracing.graph import Node, Piece, piece


@dataclass(frozen=True)
class Hidden:
    piece: Piece
    layouts: Sequence[Tensor]  # for each first projection, [row, unit] of indices into its flattened result
    results: Tensor  # the same for the last one's input

    @property
    def width(self) -> int:
        return self.results.shape[1]

    @property
    def inputs(self) -> int:
        return sum(layout.shape[1] for layout in self.layouts)

    @property
    def bounds(self) -> list[float]:
        """The constants of its clamps."""
        clamps = [node for node in self.piece.nodes if node.op in ("clamp", "hardtanh")]
        given = [value for node in clamps for value in (*node.args, *node.kwargs.values())]
        return sorted({float(value) for value in given if type(value) in (int, float)})

    def __call__(self, x: Tensor) -> Tensor:
        """From [row, the units of all first projections] to [row, hidden unit]."""
        pieces = x.split([layout.shape[1] for layout in self.layouts], 1)
        given = [
            torch.zeros(start.size).index_put_((layout,), own).view(start.value.shape)
            for start, layout, own in zip(self.piece.starts, self.layouts, pieces, strict=True)
        ]
        return self.piece(*given)[0].flatten()[self.results]

    def at(self, *columns_and_values: tuple[Tensor, Tensor]) -> Tensor:
        """The hidden unit for each of some values, where unit i is taken to read `columns[i]`."""
        count, room = len(columns_and_values[0][1]), self.results.numel()
        results = []
        for start in range(0, count, room):
            x = torch.zeros(len(self.results), self.inputs)
            for columns, values in columns_and_values:
                own = values[start : start + room]
                x[:, columns] = F.pad(own, (0, room - len(own))).view(self.results.shape)
            results.append(self(x).flatten())
        return torch.cat(results)[:count]

    def noise(self) -> Tensor:
        return 3 * torch.randn(len(self.results), self.inputs, generator=torch.Generator().manual_seed(0))


def hidden_between(layouts: Mapping[Node, Tensor], end: Node, results: Tensor, skipped: Mapping[Node, Node]) -> Hidden:
    rows = [layout.flatten(0, -2) for layout in layouts.values()]
    return Hidden(piece(layouts, [end], skipped), rows, results.flatten(0, -2))

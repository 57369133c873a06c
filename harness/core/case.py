"""A case is sizes, inputs and masks, in one convention for every subject.

Inputs are batch first and named by stream: `x` asks the questions, `memory` is attended to, and `value` is a bare
attention's third input. A mask is either boolean, with True for blocked, or a float that is added to the scores.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

# Where an attention sits: (the stream of its queries, the stream of its keys).
SITES = {"self": ("x", "x"), "cross": ("x", "memory"), "source": ("memory", "memory")}
SIDES = ("right", "left", "inner")


@dataclass(frozen=True)
class Sizes:
    """The defaults all differ, so that no two axes can be confused."""

    batch: int = 3
    length: int = 5
    memory_length: int = 7

    def of(self, stream: str) -> int:
        return self.length if stream == "x" else self.memory_length


@dataclass(frozen=True)
class Condition:
    """Another way to call a module than on a short input in eval mode."""

    name: str  # it begins a sentence
    sizes: Sizes
    in_training: bool = False
    gradients: bool = False
    sides: tuple[str, ...] = ()  # where the padding stands, if that is what is special


@dataclass(frozen=True)
class Case:
    inputs: dict[str, Tensor]  # stream: [batch, length, width], or [batch, length] of token ids
    padding: dict[str, Tensor] = field(default_factory=dict)  # stream: [batch, length]
    pairs: dict[str, Tensor] = field(default_factory=dict)  # site: [query, key]
    seed: int = 0

    @property
    def x(self) -> Tensor:
        return self.inputs["x"]

    @property
    def sizes(self) -> Sizes:
        return Sizes(len(self.x), self.x.shape[1], self.inputs.get("memory", self.x).shape[1])

    def with_inputs(self, **inputs: Tensor) -> "Case":
        return replace(self, inputs=self.inputs | inputs)

    def with_masks(self, padding: dict[str, Tensor] | None = None, pairs: dict[str, Tensor] | None = None) -> "Case":
        """The same inputs under these masks and no others."""
        return replace(self, padding=padding or {}, pairs=pairs or {})

    def unmasked(self) -> "Case":
        return self.with_masks()

    def map_inputs(self, change: Callable[[Tensor], Tensor]) -> "Case":
        return replace(self, inputs={stream: change(tensor) for stream, tensor in self.inputs.items()})

    def map_masks(self, change: Callable[[Tensor], Tensor]) -> "Case":
        padding = {stream: change(mask) for stream, mask in self.padding.items()}
        return self.with_masks(padding, {site: change(mask) for site, mask in self.pairs.items()})

    def to(self, dtype: torch.dtype) -> "Case":
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return self.map_inputs(cast).map_masks(cast)

    def rows(self, index: Sequence[int]) -> "Case":
        padding = {stream: mask[list(index)] for stream, mask in self.padding.items()}
        return self.map_inputs(lambda tensor: tensor[list(index)]).with_masks(padding, self.pairs)

    def noise(self, like: Tensor, draw: int = 0) -> Tensor:
        """Fresh values that depend only on the case's seed and on `draw`."""
        generator = torch.Generator().manual_seed(self.seed * 31 + draw + 1_000_003)
        return torch.randn(like.shape, generator=generator, dtype=torch.float64).to(like)

    def redrawn(self, stream: str, where: Tensor | None = None, times: float = 1.0) -> "Case":
        """New values at some positions of a stream, or at all of them. Values go with their keys."""
        changed = {}
        for draw, name in enumerate(["memory", "value"] if stream == "memory" else [stream]):
            if (old := self.inputs.get(name)) is not None:
                new = self.noise(old, draw) * times
                changed[name] = new if where is None else torch.where(where[..., None].to(old.device), new, old)
        return self.with_inputs(**changed)

    def bias(self, site: str) -> Tensor:
        """Both masks of one attention as a single addend to its scores, [batch, 1, query, key]."""
        queries, keys = SITES[site]
        sizes = self.sizes
        dtype = self.x.dtype if self.x.is_floating_point() else torch.float64
        total = self.x.new_zeros(sizes.batch, 1, sizes.of(queries), sizes.of(keys), dtype=dtype)
        if keys in self.padding:
            total = total + additive(self.padding[keys], dtype)[:, None, None, :]
        if site in self.pairs:
            total = total + additive(self.pairs[site], dtype)
        return total


def additive(mask: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)


def blocked(mask: Tensor) -> Tensor:
    return mask.isneginf() if mask.is_floating_point() else mask


def future(queries: int, keys: int, offset: int = 1) -> Tensor:
    """The causal mask: True where a key comes after its query."""
    return torch.ones(queries, keys, dtype=torch.bool).triu(offset)


def draw_padding(batch: int, length: int, sides: Sequence[str], generator: torch.Generator) -> Tensor:
    """Rows take the sides in turn and differ in how much they lose. Every row keeps a key."""
    mask = torch.zeros(batch, length, dtype=torch.bool)
    shift = int(torch.randint(6, (), generator=generator))
    for row in range(batch if length > 1 else 0):
        count = 1 + (row + shift) % max(length - 2, 1)
        start = {"right": length - count, "left": 0, "inner": 1}[sides[(row + shift) % len(sides)]]
        mask[row, start : start + count] = True
    return mask


def draw_pairs(hidden: Tensor, generator: torch.Generator) -> Tensor:
    """A random [query, key] mask that leaves each query a key, given what is `hidden` already [batch, query, key]."""
    draw = torch.rand(hidden.shape[1:], generator=generator, dtype=torch.float64)
    spared = draw.masked_fill(hidden, -1).argmax(-1)  # [batch, query]
    return (draw < 0.45).scatter(1, spared.T, False)

"""What became of the clauses on a module's cache, generation loops and loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from .needs import Need


@dataclass(frozen=True)
class Usage:
    offers: frozenset[Need] = frozenset()
    outcomes: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # by clause: its status, and the detail
    samples: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)  # results on fixed inputs

    def fingerprint(self) -> dict[str, Tensor]:
        """The cached outputs, greedy tokens and loss on fixed inputs, under the weights that the module holds now."""
        return {name: sample() for name, sample in self.samples.items()}

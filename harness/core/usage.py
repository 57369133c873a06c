"""A module's cache, generation loop and loss, behind one interface."""

from dataclasses import dataclass

from .needs import Need


@dataclass(frozen=True)
class Usage:
    offers: frozenset[Need] = frozenset()

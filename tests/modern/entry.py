"""An entry is a subclass of one part of the base model. Its docstring says what it does."""

import re
from dataclasses import dataclass, field

import torch

from transformer_spec.core.weights import randomise

from .base import Attention, Experts, FeedForward, Layer, Model, Norm

PLACES = {  # a part: the argument of Model that takes it, and the path of its last instance
    Norm: ("norm", "norm"),
    Attention: ("attention", "layers.1.attention"),
    FeedForward: ("feed_forward", "layers.1.feed_forward"),
    Experts: ("feed_forward", "layers.1.feed_forward"),
    Layer: ("layer", "layers.1"),
    Model: (None, ""),
}
ENTRIES = {}  # by class


@dataclass(frozen=True, repr=False)
class Entry:
    part: type
    faulty: bool
    formula: dict = field(default_factory=dict)  # of a sound entry: its arguments to reference.py
    tolerance: float = 1e-10  # to which it meets that formula in float64
    source: str = ""  # a public report of the same kind of fault
    length: int = 13  # at which the fault shows
    dtype: torch.dtype = torch.float32  # to which the built model is cast

    def __repr__(self):
        return self.name

    @property
    def name(self):
        return re.sub(r"(?<!^)(?=[A-Z])", "-", self.part.__name__).lower()

    @property
    def statement(self):
        return self.part.__doc__

    @property
    def kind(self):
        return next(kind for kind in PLACES if issubclass(self.part, kind))

    @property
    def path(self):
        return PLACES[self.kind][1]

    @property
    def twin(self):
        """The sound part that a fault departs from. It has the same weights."""
        return next(part for part in self.part.__mro__ if part in PLACES or not ENTRIES[part].faulty)

    def module(self, part=None):
        """A fresh, seeded model around this entry's part, or around another of its kind."""
        argument, part = PLACES[self.kind][0], part or self.part
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            model = Model(**{argument: part}) if argument else part()
        randomise(model.parameters(), seed=0)
        return model.to(self.dtype).eval()


def sound(tolerance=1e-10, **formula):
    """Registers a design or a spelling. Its formula is that of the class that it extends, with these changes."""

    def register(part):
        inherited = ENTRIES[part.__base__].formula if part.__base__ in ENTRIES else {}
        ENTRIES[part] = Entry(part, False, inherited | formula, tolerance)
        return part

    return register


def fault(source="", **details):
    """Registers what is wrong in any model, or contradicts the module itself. `source` is a path on github.com."""

    def register(part):
        ENTRIES[part] = Entry(part, True, source=source and f"https://github.com/{source}", **details)
        return part

    return register

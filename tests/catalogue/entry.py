"""An entry is a named change to the correct model, and the stand-in for `impl` that carries it."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
from torch import nn

from catalogue.base import STEPWISE
from catalogue.demo import Demo
from transformer_spec import impl
from transformer_spec.core.case import Sizes
from transformer_spec.spec import subjects

SHAPE = subjects.Shape(heads=2, head_width=6, hidden=20, depth=2)  # sqrt(head width) is not the head count
KINDS = ("attention", "positional", "encoder_layer", "decoder_layer", "encoder", "decoder", "model")


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    summary: str
    changes: tuple[tuple[str | None, object], ...]  # (None, a class that overrides steps) or (a public name, its value)
    kind: str | None  # the smallest subject that shows it; None if it lives in no module
    clause: str | None = None
    tag: str | None = None
    roles: Callable = subjects.attention_slots
    shape: subjects.Shape = SHAPE
    sizes: Sizes = Sizes()

    def __repr__(self):
        return self.name

    @functools.cached_property
    def package(self):
        """A namespace with all of `impl`'s public names."""
        package = SimpleNamespace(**{name: getattr(impl, name) for name in impl.__all__})
        overrides = [change for name, change in self.changes if name is None]
        classes = {}
        for stock, stepwise in STEPWISE.items():
            classes[stock] = _adopting(_mixed(stock, stepwise, overrides), stock, classes)
        for name, value in vars(package).items():
            if isinstance(value, type):
                setattr(package, name, classes.get(value) or _mixed(value, value, overrides))
        demo = _mixed(Demo, Demo, overrides)(package)
        vars(package).update({name: getattr(demo, name) for name in Demo.provides})
        vars(package).update({name: change for name, change in self.changes if name})
        return package

    def subject(self, kind=None, seed=0):
        return subjects.build(kind or self.kind, self.shape, self.sizes, seed, package=self.package, roles=self.roles)

    def module(self, kind=None):
        """A fresh module as its author would hand it over: float32, in training mode, with default weights."""
        kind, shape, package, rate = kind or self.kind, self.shape, self.package, subjects.DROPOUT
        if kind not in KINDS:
            raise ValueError(f"{self.name} has no module of kind {kind}, expected one of {KINDS}")
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            if kind == "attention":
                return package.MultiheadAttention(shape.width, shape.heads, rate)
            if kind == "positional":
                return package.PositionalEncoding(shape.width, rate, 128)
            if kind == "model":
                layers = shape.width, shape.heads, shape.depth, shape.depth, shape.hidden
                return package.Transformer(15, 18, self.sizes.length, *layers, rate)
            stack = f"Transformer{kind.removesuffix('_layer').title()}"
            layer = getattr(package, f"{stack}Layer")(shape.width, shape.heads, shape.hidden, rate)
            if kind.endswith("_layer"):
                return layer
            return getattr(package, stack)(layer, shape.depth, nn.LayerNorm(shape.width))

    @property
    def steps(self):
        """What it overrides, as (the class or None, the name)."""
        steps = {(None, name) for name, _ in self.changes if name}
        for change in (change for name, change in self.changes if name is None):
            targets = [base for base in STEPWISE.values() if _applies(change, base)] or [change.__base__]
            own = [name for name in vars(change) if name == "__init__" or not name.startswith("__")]
            steps |= {(target, name) for target in targets for name in own}
        return steps


def _applies(change, base):
    return issubclass(change, base) or issubclass(base, change.__base__)


def _mixed(stock, base, overrides):
    mixins = [change for change in overrides if _applies(change, base)]
    return type(stock.__name__, (*mixins, base), {"__module__": mixins[0].__module__}) if mixins else base


def _adopting(mixed, stock, classes):
    @functools.wraps(stock.__init__)
    def __init__(self, *args, **options):
        mixed.__init__(self, *args, **options)
        self.adopt()

    return type(stock.__name__, (mixed,), {"__init__": __init__, "classes": classes, "__module__": mixed.__module__})


def _entry(change, replaces=None, value=False, **fields):
    name = re.sub("(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", "-", change.__name__).lower()
    summary = " ".join(inspect.cleandoc(change.__doc__).split())
    changes = ((replaces, change() if value else change),)
    return Entry(name, summary, changes, **{"kind": getattr(change, "kind", None)} | fields)


def fault(clause, tag="intrinsic", **fields):
    """Make a fault of a subclass, or with `replaces="name"` of a function. Its docstring says what is wrong.

    With `value=True` as well, the name takes what the function returns.
    `clause` must catch it. The tag is "contract" if the same behaviour could be another module's legitimate convention.
    """
    return functools.partial(_entry, clause=clause, tag=tag, **fields)


def rewrite(**fields):
    return functools.partial(_entry, **fields)


def combine(first, second):
    """Both entries in one model, or None if they override the same step or need different subjects."""
    special = [entry for entry in (first, second) if (entry.roles, entry.shape, entry.sizes) != _USUAL]
    if first.steps & second.steps or len(special) > 1:
        return None
    kinds = {first.kind, second.kind}
    return replace(
        (special or [first])[0],
        name=f"{first.name}+{second.name}",
        summary=f"{first.summary} {second.summary}",
        changes=first.changes + second.changes,
        kind=next((kind for kind, parts in _CONTAINS.items() if kinds <= {kind, *parts}), None),
        clause=first.clause or second.clause,
        tag="intrinsic" if "intrinsic" in (first.tag, second.tag) else first.tag or second.tag,
    )


_USUAL = subjects.attention_slots, SHAPE, Sizes()
_CONTAINS = {
    "attention": (),
    "positional": (),
    "encoder_layer": ("attention",),
    "decoder_layer": ("attention", "encoder_layer"),  # a fault of the smaller layer is written for both
    "encoder": ("attention", "encoder_layer"),
    "decoder": ("attention", "encoder_layer", "decoder_layer", "encoder"),
    "model": KINDS,
}
BASE = Entry("base", "The correct model, with no step overridden.", (), "model")

"""What the user may tell about a module, and what the module tells about itself."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ..core.clause import KINDS
from ..core.weights import members
from ..tracing.ops import leaves


class BadHint(ValueError):
    """A hint that the module turns out not to allow."""


@dataclass(frozen=True)
class Hints:
    kind: str | None = None
    heads: int | None = None
    call: Callable[..., Any] | None = None
    example: tuple[Any, Any] | None = None
    pad_id: int | None = None
    generate: Callable[..., Any] | None = None
    longest: int | None = None  # the positions of the longest call that `record` and `compare` make
    recorded: tuple[Any, Any] | None = None  # the call that a layer got from its model
    may_be_sound: bool = True  # baselines of formats 1 and 2 call a model of waveforms on vectors
    may_crop: bool = True  # whether the layers may get only the first of a front end's many positions

    def __post_init__(self) -> None:
        if self.kind not in (None, *KINDS):
            raise ValueError(f"kind is {self.kind!r}, expected one of {', '.join(KINDS)}")
        for name, least in (("heads", 1), ("pad_id", 0), ("longest", 1)):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < least):
                raise ValueError(f"{name} is {value!r}, expected a whole number of at least {least}")
        if not (self.call is None or callable(self.call)):
            raise TypeError(f"call is {self.call!r}, expected a function such as lambda module, x: module(x)")
        match self.example:
            case None | (tuple() | list(), dict()):
                return
        raise TypeError("example must be a pair (args, kwargs), such as ((x, mask), {})")


def submodules(module: nn.Module) -> list[nn.Module]:
    return [each for each in members(module).values() if isinstance(each, nn.Module)]


def stated(module: nn.Module) -> Iterator[tuple[str, int]]:
    """The whole numbers among the attributes of a module, of its parts, and of their configuration objects."""
    for each in submodules(module):
        holders = [each, *(v for k, v in vars(each).items() if k[0] != "_" and not isinstance(v, type | Tensor))]
        for holder in holders:
            attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
            yield from ((str(name), value) for name, value in attributes.items() if type(value) is int)


def stated_pad_ids(module: nn.Module, hints: Hints) -> list[int]:
    if hints.pad_id is not None:
        return [hints.pad_id]
    is_pad = re.compile(r"(^|_)pad(ding)?(_token)?_?(id|idx|index)$|^pad(_token)?$", re.IGNORECASE).search
    return list(dict.fromkeys(value for name, value in stated(module) if is_pad(name) and value >= 0))


def likely_widths(module: nn.Module) -> list[int]:
    """Sizes that the model width may be, the likeliest first."""
    votes: Counter[int] = Counter()
    for each in submodules(module):
        held = [*each.parameters(recurse=False), *each.buffers(recurse=False), *leaves(list(vars(each).values()))]
        for tensor in {id(tensor): tensor for tensor in held if not nn.parameter.is_lazy(tensor)}.values():
            if tensor.is_floating_point() and tensor.ndim:
                votes.update(dict.fromkeys(tensor.shape, 10))
                votes[tensor.shape[-1]] += 5
    votes.update(value for _, value in stated(module))
    return [size for size, _ in votes.most_common() if 1 < size <= 16384][:6] or [16]


def likely_lengths(module: nn.Module, width: int) -> list[int]:
    """For a module that takes one length only: what it states, or what a flattening head implies."""
    shapes = [size for p in module.parameters() if not nn.parameter.is_lazy(p) for size in p.shape]
    implied = [size // width for size in reversed(shapes) if size % width == 0]
    named = sorted(stated(module), key=lambda item: not re.search("len|seq|block|context", item[0]))
    lengths = dict.fromkeys(
        [value for _, value in named[:3]] + implied[:3] + likely_widths(module) + [value for _, value in named]
    )
    return [length for length in lengths if 2 < length <= 256][:10]

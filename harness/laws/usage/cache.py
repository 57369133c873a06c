"""A protocol is how a module's cache is driven: what holds it, who counts positions, and what empties it."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...calling.channel import Channel
from ...calling.convention import Convention
from ...core.case import Case
from ...tracing.ops import Widen, invoke_users_code
from .names import CACHE, RESET, SET_UP, methods, sized_call
from .passes import invoked, prefix

# What an argument is given for the positions from `start` to `stop` of a batch.
Form = Callable[[int, int, int], Any]
OFFSET: Form = lambda start, stop, batch: start  # noqa: E731
RANGE: Form = lambda start, stop, batch: torch.arange(start, stop)  # noqa: E731
RANGES: Form = lambda start, stop, batch: torch.arange(start, stop).repeat(batch, 1)  # noqa: E731
IS_FIRST: Form = lambda start, stop, batch: start == 0  # noqa: E731


@dataclass(frozen=True)
class Protocol:
    module: nn.Module
    convention: Convention
    flags: tuple[str, ...] = ()  # switched on
    holder: str | None = None  # the argument that takes the cache; without one the module keeps it
    empty: Callable[[Case], Any] = lambda case: None
    is_guess: bool = False  # that cache is of one of several classes that it might take
    pick: int = 0  # which of the things that it returns is the cache
    positions: Mapping[str, Form] = field(default_factory=dict)
    whole: bool = False  # it takes the whole sequence again, and skips what the cache holds
    new_keys_only: bool = False  # its masks leave out the keys that the cache holds

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*filter(None, [self.holder]), *self.flags, *self.positions)

    def __str__(self) -> str:
        calls = [f"{name}()" for name in (*methods(self.module, SET_UP), *methods(self.module, RESET))]
        return ", ".join([*self.arguments, *calls, *["the whole sequence each time"] * self.whole])

    def begin(self, case: Case) -> None:
        empty_cache(self.module)
        set_up_cache(self.module, len(case.x), case.sizes.length)

    def steps(self, case: Case, chunks: Sequence[int]) -> Iterator[tuple[Tensor, list[Any]]]:
        """After each chunk, the output at its positions, and whatever may be the cache."""
        with Widen():
            cache = own = invoke_users_code(self.empty, case)
        for start, stop in spans(chunks):
            first = 0 if self.whole else start
            seen = prefix(case, stop)
            values = dict.fromkeys(self.flags, True) | self._masks(seen, first)
            values |= {name: form(start, stop, len(case.x)) for name, form in self.positions.items()}
            values |= {self.holder: cache} if self.holder else {}
            padding = {stream: mask[:, first:] if stream == "x" else mask for stream, mask in seen.padding.items()}
            chunk = seen.with_inputs(x=seen.x[:, first:]).with_masks(padding)
            output, result = invoked(self.convention, chunk, values)
            caches = returned(result) if self.holder else []
            caches += [own] if own is not None or not caches else []
            cache = caches[self.pick]
            yield output[:, start - stop :], caches

    def _masks(self, seen: Case, start: int) -> dict[str, Tensor]:
        needed = {
            name: channel
            for name, channel in self.convention.channels.items()
            if channel.is_needed(seen) or self.convention.is_required(name)
        }
        return {name: self._cut(channel, channel(seen), start) for name, channel in needed.items()}

    def _cut(self, channel: Channel, mask: Tensor, start: int) -> Tensor:
        """The rows of the new queries."""
        cut = {"self": "qk" if self.new_keys_only else "q", "cross": "q", "source": ""}[channel.site]
        return mask[tuple(slice(start if axis in cut else 0, None) for axis in channel.axes.split())]


def spans(chunks: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *itertools.accumulate(chunks)]))


def returned(result: Any) -> list[Any]:
    """What in a result may be the cache, the likeliest first."""
    if isinstance(result, Mapping) or hasattr(result, "__dataclass_fields__") or hasattr(result, "_asdict"):
        named = result if isinstance(result, Mapping) else getattr(result, "_asdict", lambda: vars(result))()
        return [value for name, value in named.items() if CACHE(name) and "hidden" not in name and value is not None]
    if not isinstance(result, tuple | list):
        return []
    rest = [each for each in result[:0:-1] if each is not None and getattr(each, "ndim", 3) > 2]
    tensors = [each for each in rest if isinstance(each, Tensor)]
    pair = [(tensors[1], tensors[0])] if len(tensors) > 1 else []  # keys and values, side by side
    return [*(each for each in rest if not isinstance(each, Tensor)), *pair, *tensors]


def resets(module: nn.Module) -> list[Callable[[], object]]:
    """Its own methods that empty its cache or, if it has none, those of its parts."""
    examples = {type(each): each for each in module.modules()}
    kinds = {kind for kind, example in examples.items() if methods(example, RESET)}
    owners = [module] if type(module) in kinds else [each for each in module.modules() if type(each) in kinds]
    return [getattr(owner, name) for owner in owners for name in methods(owner, RESET)]


def empty_cache(module: nn.Module) -> None:
    with Widen(), torch.no_grad():
        for reset in resets(module):
            invoke_users_code(sized_call, reset, module, 1, 1)


def set_up_cache(module: nn.Module, batch: int, length: int) -> None:
    with Widen():
        for name in methods(module, SET_UP):
            invoke_users_code(sized_call, getattr(module, name), module, batch, length)

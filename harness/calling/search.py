"""Try calls until some run. Argument names order the tries; what runs decides."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.case import Case, Sizes
from ..tracing.interceptor import Op
from ..tracing.ops import REFUSALS, Widen, leaves
from .channel import ADDITIVE, ATTEND, OPPOSITE, Channel
from .convention import BATCH_FIRST, IN_HEADS, NONE, SEQUENCE_FIRST, UNBATCHED, Convention, Filler, Source
from .cropping import too_many_for
from .hints import Hints, likely_lengths, likely_widths
from .shapes import likely_shapes, takes_a_waveform
from .tables import table_arguments

SIDE_INPUT = re.compile(
    r"mask|pad|len(s|gths?)?$|pos|cache|past|bias|label|type|segment|seg_|freq|index|(^|_)(cos|sin|rope|rotary)(_|$)",
    re.I,
)
PATTERNS = [
    ("x",),
    ("x", "memory"),
    ("memory", "x"),
    ("x", "memory", "value"),
    ("memory", "value", "x"),
    ("memory", "x", "value"),
]
FEW_IDS = 4  # until a trace shows the size of the embedding
BUDGET = 400_000  # torch calls, each try counting as a hundred more
ENTRIES = 1000  # in a try that fails, count as one more call


class Progress(Widen):
    """Counts torch calls: the further a call gets before it fails, the closer it is to the right one."""

    calls = entries = 0

    def answer(self, op: Op) -> Any:
        self.calls += 1
        self.entries += op.args[0].numel() if op.args and type(op.args[0]) is Tensor else 0
        return super().answer(op)


def signature_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    everything = inspect.signature(function.forward if isinstance(function, nn.Module) else function).parameters
    named = {name: p for name, p in everything.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    spare = 3 * any(p.kind is p.VAR_POSITIONAL for p in everything.values())
    unnamed = (inspect.Parameter(f"arg{n}", inspect.Parameter.POSITIONAL_ONLY, default=None) for n in range(spare))
    return dict(
        sorted((named | {p.name: p for p in unnamed}).items(), key=lambda item: item[1].kind is item[1].KEYWORD_ONLY)
    )


def distinct_sizes(width: int) -> Sizes:
    """None divides the width, so none can be taken for the number of heads or for their width."""
    return Sizes(*[size for size in (3, 5, 7, 11, 13, 17, 19) if width % size][:3])


@dataclass
class Search:
    module: nn.Module
    hints: Hints
    run: Callable[[Convention], object]
    spent: int = 0
    errors: dict[Convention, type] = field(default_factory=dict)
    furthest: tuple[int, BaseException, Convention | None] = (-1, TypeError("it takes no input"), None)
    example: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.function: Callable[..., Any] = partial(self.hints.call, self.module) if self.hints.call else self.module
        self.parameters = signature_of(self.function)
        if self.hints.example:
            args, kwargs = self.hints.example
            self.example = dict(zip(self.parameters, args, strict=False)) | kwargs
            for name in self.example:
                usual = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                self.parameters[name] = self.parameters.get(name, usual).replace(default=usual.empty)
        self.unnamed = [
            name for name, p in self.parameters.items() if p.kind is p.POSITIONAL_ONLY and p.default is None
        ]
        self.fixed = {name: Filler.of(value) for name, value in self.example.items() if not list(leaves(value))}
        self.has_words = any(isinstance(each, nn.Embedding) for each in self.module.modules())
        self.widths = likely_widths(self.module)
        self.shown = [x for x in self.example.values() if isinstance(x, Tensor) and x.ndim in (2, 3)]
        self.widths = list(dict.fromkeys([x.shape[-1] for x in self.shown[:3] if x.is_floating_point()] + self.widths))

    def rounds(self) -> Iterator[tuple[list[Convention], bool]]:
        """Calls that run, a round at a time, and whether the usual rounds are over. Each allows a stranger module."""
        layouts, usual = (BATCH_FIRST, SEQUENCE_FIRST), distinct_sizes(self.widths[0])
        plain = list(self._conventions(distinct_sizes, layouts))
        # What `*args` passes on may be required further in.
        passed_on = [dict.fromkeys(self.unnamed[: count + 1], NONE) for count in range(len(self.unnamed))]
        longer = [
            each.given(more | dict(each.arguments))
            for more in passed_on
            for each in plain
            if more.keys() - each.arguments.keys()
        ]
        shaped = list(self._shaped(usual))
        if self._takes_sound() or (
            any(len(shape) > 2 for each in shaped[:1] for shape in each.shapes.values()) and self._takes_images()
        ):
            yield self._running(shaped), True
        yield self._running([*plain, *longer, *self._with_tables(plain)]), False
        yield self._running(self._conventions(distinct_sizes, layouts, other_widths=True)), False
        for conventions in (
            self._conventions(lambda _: replace(usual, memory_length=usual.length), layouts),
            self._conventions(lambda width: replace(distinct_sizes(width), batch=1), (UNBATCHED,)),
            shaped,
            self._in_heads(),
            self._tables(),
            self._with_all_required(plain),
            *(self._conventions(partial(lambda sizes, _: sizes, sizes), layouts) for sizes in self._odd_sizes(usual)),
            self._conventions(distinct_sizes, layouts, anywhere=True),
        ):
            yield self._running(conventions), True

    def _odd_sizes(self, usual: Sizes) -> Iterator[Sizes]:
        for axis in (0, 1) if self.shown else ():
            lengths = [x.shape[1 - axis] for x in self.shown[:2]]
            yield from {Sizes(self.shown[0].shape[axis], *pair): 0 for pair in itertools.product(lengths, repeat=2)}
        yield from (Sizes(), Sizes(3, 5, 5), Sizes(2, 3, 4))
        for length in likely_lengths(self.module, self.widths[0]):
            batch, other = [size for size in (usual.batch, usual.memory_length, usual.length) if size != length][:2]
            yield from (Sizes(batch, length, other), Sizes(batch, length, length), Sizes(batch, other, length))

    def _assignments(self, anywhere: bool) -> Iterator[dict[str, str]]:
        free = [name for name, p in self.parameters.items() if name not in self.fixed and p.default in (p.empty, None)]
        free = free if anywhere else [name for name in free if name not in self.unnamed] or free
        first = next((name for name in free if not re.search("mask|position_ids", name)), None)
        names = [name for name in free if anywhere or name == first or not SIDE_INPUT.search(name)][:7]
        for pattern in PATTERNS if names else ():
            for others in itertools.combinations(names[1:], len(pattern) - 1):
                yield dict(zip((names[0], *others), pattern, strict=True))

    def _conventions(
        self,
        sizes: Callable[[int], Sizes],
        layouts: tuple[str, ...],
        other_widths: bool = False,
        anywhere: bool = False,
    ) -> Iterator[Convention]:
        required = {name: NONE for name, p in self.parameters.items() if p.default is p.empty}
        for width, streams in itertools.product(self.widths, list(self._assignments(anywhere))):
            names = [stream for stream in ("x", "memory", "value") if stream in streams.values()]
            choices: list[tuple[tuple[int, ...], tuple[str, ...]]] = [((width,) * len(names), ())]
            if other_widths:
                others = itertools.product(self.widths[:4], repeat=len(names) - 1)
                choices = [((width, *rest), ()) for rest in others if set(rest) - {width}]
            elif len(names) < 3 and width == self.widths[0]:
                choices += [((FEW_IDS,) * len(names), tuple(names))] + [((FEW_IDS, width), ("x",))] * (len(names) == 2)
            for (widths, tokens), layout in itertools.product(choices, layouts):
                arguments: dict[str, Source] = {**required, **self.fixed, **streams}
                by_stream = dict(zip(names, widths, strict=True))
                yield Convention(self.function, self.parameters, arguments, by_stream, tokens, layout, sizes(width))

    def _with_tables(self, plain: list[Convention]) -> Iterator[Convention]:
        """A table that has a default is passed only if the call fails without it."""
        likeliest = [each for each in plain if list(each.widths) == ["x"] and not each.tokens][:4]
        tables = list(table_arguments(self.module, [name for name in self.parameters if name not in self.fixed]))
        if tables and not any(self._attempt(each) is None for each in likeliest):
            yield from (each.given(table) for each in likeliest for table in tables if not table.keys() & each.streams)

    def _with_all_required(self, plain: list[Convention]) -> Iterator[Convention]:
        """Masks and positions that default to None, and that the module cannot do without."""
        names = [name for name, each in self.parameters.items() if each.default is None and re.search("mask|pos", name)]
        parameters = {
            **self.parameters,
            **{name: self.parameters[name].replace(default=inspect.Parameter.empty) for name in names},
        }
        for each in plain if names else ():
            yield replace(each, parameters=parameters, arguments=dict.fromkeys(names, NONE) | dict(each.arguments))

    def _takes_images(self) -> bool:
        """A convolution would take vectors for one image with no batch axis, so images must be tried first."""
        shown = any(
            isinstance(each, Tensor) and each.ndim > 3 and each.is_floating_point()
            for each in [*self.example.values()][:1]
        )
        first, others = next(iter(self.parameters), ""), [*self.parameters.values()][1:]
        is_optional = re.search("ids|token", first) and all(each.default is not each.empty for each in others)
        return shown or (not is_optional and any(isinstance(each, nn.Conv2d) for each in self.module.modules()))

    def _takes_sound(self) -> bool:
        """Its first weights are a convolution that is more than a projection, or it takes a waveform."""
        first = next((each for each in self.module.modules() if [*each.parameters(recurse=False)]), None)
        is_front = isinstance(first, nn.Conv1d) and first.kernel_size != (1,) and self.has_words
        return is_front or self._takes_a_waveform()

    def _takes_a_waveform(self) -> bool:
        return self.hints.may_be_sound and takes_a_waveform(self.module)

    def _shaped(self, sizes: Sizes) -> Iterator[Convention]:
        """An image or a spectrogram, alone or as what a decoder of token ids attends to."""
        required = {name: NONE for name, p in self.parameters.items() if p.default is p.empty}
        shown = [
            tuple(x.shape[1:])
            for x in self.example.values()
            if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 2 - self._takes_a_waveform()
        ]
        assignments = [streams for streams in self._assignments(anywhere=False) if len(streams) < 3]
        many = too_many_for(self.module)
        shapes = [each for each in likely_shapes(self.module) if len(each) > 1 or self.hints.may_be_sound]
        for shape, streams in itertools.product(shown[:1] or shapes, assignments):
            stream, tokens = ("memory", ("x",)) if len(streams) == 2 else ("x", ())
            arguments: dict[str, Source] = {**required, **self.fixed, **streams}
            convention = Convention(
                self.function, self.parameters, arguments, {"x": FEW_IDS}, tokens, sizes=sizes, shapes={stream: shape}
            )
            crops = many if self.hints.may_crop and math.prod(shape[1:]) >= many else 0
            yield replace(convention, crops=crops).at_length(stream, sizes.of(stream) + 12)

    def _in_heads(self) -> Iterator[Convention]:
        """For an attention that has no projections of its own."""
        for each in (
            self._conventions(distinct_sizes, (IN_HEADS,)) if not any(True for _ in self.module.parameters()) else ()
        ):
            if len(each.widths) == 3:
                yield replace(each, widths={stream: 2 * width for stream, width in each.widths.items()})

    def _tables(self) -> Iterator[Convention]:
        """A positional table may be asked for by its sizes alone."""
        names = [name for name, p in self.parameters.items() if p.default is p.empty] or list(self.parameters)[:1]
        wide = Filler(lambda case: case.x.shape[-1])
        for width in self.widths:
            for length in (
                Filler(lambda case: case.sizes.length),
                Filler(lambda case: torch.arange(case.sizes.length)),
            ):
                for order in itertools.permutations((length, wide)[: len(names)]):
                    arguments = dict(zip(names, order, strict=False))
                    yield Convention(
                        self.function, self.parameters, arguments, {"x": width}, sizes=distinct_sizes(width)
                    )

    def _running(self, conventions: Iterable[Convention]) -> list[Convention]:
        reached = {convention: self._attempt(convention) for convention in conventions}
        if running := [convention for convention, progress in reached.items() if progress is None]:
            return running
        # A wrong shape is not cured by a mask in place of None.
        curable = [
            each for each in reached if not issubclass(self.errors.get(each, RuntimeError), RuntimeError | IndexError)
        ]
        likeliest = sorted(curable, key=lambda convention: -(reached[convention] or 0))[:8]
        for filled in filter(None, (self._filled(each, reached[each] or 0) for each in likeliest)):
            flipped = {name: replace(each, code=OPPOSITE[each.code]) for name, each in filled.channels.items()}
            running += [filled, filled.given(flipped)] if flipped else [filled]
        return running

    def _filled(self, convention: Convention, progress: int) -> Convention | None:
        """Replace None by neutral masks and ids, keeping each choice that takes the call further."""
        empty = [name for name, source in convention.arguments.items() if source is NONE]
        while empty:
            before = progress
            for name in empty:
                for trial in [convention.given({name: source}) for source in self._fillers(name, convention)]:
                    if (reached := self._attempt(trial)) is None:
                        return trial
                    if reached > progress:
                        convention, progress = trial, reached
            if progress == before:
                break
        return None

    def _fillers(self, name: str, convention: Convention) -> list[Source]:
        sites = ("cross", "source", "self") if "memory" in convention.widths else ("self",)
        axes: tuple[str, ...] = ("b 1 1 k", "b 1 k", "b k", "b 1 q k", "b q k", "q k", "b")
        axes = axes[-1:] + axes[:-1] if "len" in name else axes
        masks: list[Source] = [
            Channel(site, each, code) for code in (ATTEND, ADDITIVE) for each in axes for site in sites
        ]
        places = [partial(_places, stream=stream) for stream in convention.tokens or ["x"]]
        counted: list[Source] = [Filler(each) for each in places]
        zeros: list[Source] = [Filler(partial(each, step=0)) for each in places]
        shown: list[Source] = [Filler.of(self.example[name])] if name in self.example else []
        flags: list[Source] = [Filler.of(False), Filler.of(0)]
        if re.search("mask|pad|len", name, re.I) and "masked" not in name:
            return masks + shown + flags
        return shown + (counted + zeros if "pos" in name else zeros + counted) + flags + masks

    def _attempt(self, convention: Convention) -> int | None:
        """None if the call runs, or else how far it gets."""
        if self.spent > BUDGET:
            return 0
        progress = Progress()

        def counted(*args: Any, **kwargs: Any) -> Any:
            with progress:
                return convention.function(*args, **kwargs)

        try:
            with torch.no_grad():
                if convention.crops:  # cropping would make a wrong length fit
                    self.run(
                        replace(convention, function=counted, crops=False, sizes=replace(convention.sizes, batch=1))
                    )
                self.run(replace(convention, function=counted))
        except REFUSALS as error:
            self.errors[convention] = type(error)
            self.spent += progress.entries // ENTRIES
            likelihood = 2 * progress.calls + (bool(convention.tokens) == self.has_words)
            self.furthest = max(self.furthest, (likelihood, error, convention), key=lambda each: each[0])
            return progress.calls
        finally:
            self.spent += progress.calls + 100
        return None


def _places(case: Case, stream: str, step: int = 1) -> Tensor:
    return step * torch.arange(case.sizes.of(stream)).repeat(case.sizes.batch, 1)


def by_name(function: Callable[..., Any], given: tuple[Any, Any]) -> dict[str, Any]:
    """The arguments of a call."""
    return {**dict(zip(signature_of(function), given[0], strict=False)), **given[1]}

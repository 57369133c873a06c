"""One side of a comparison: a borrowed module, read far enough to load weights into it and to call it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ..analysis import Analysis
from ..calling.blind import Blind, free_arguments
from ..calling.calls import Uncallable, materialised
from ..calling.convention import Convention
from ..calling.hints import BadHint, Hints
from ..core.case import SITES
from ..core.weights import Slot, randomise
from ..reading.wiring.reading import Reading
from ..runner import as_module, name_of, size_of
from ..tracing.borrow import HALVES, Borrowed, borrow
from ..tracing.depth import Stack, Unlike, parameters_in, stood_for
from ..tracing.graph import ancestors
from ..tracing.ops import REFUSALS, describe
from ..tracing.trace import Trace
from ..tracing.wrappers import stand_ins
from .examples import AsGiven, as_given
from .result import NoCall, Unusable
from .roles import Named, Slots, by_role, held, in_buffers, weights_of

Target = nn.Module | Callable[..., Any]
Analyse = Callable[[Borrowed, Hints], Analysis]
HINT = "Pass one valid call as `example=(args, kwargs)`, or wrap it with `call=lambda module, x: ...`."


@dataclass(frozen=True)
class Side:
    name: str
    analysis: Analysis
    convention: Convention  # with its masks
    weights: Named
    roles: Slots | None
    own: Mapping[Tensor, Tensor]  # each tensor's real values, which borrowing has put aside
    left_out: Named  # the real parameters of the layers that others stand for

    @property
    def borrowed(self) -> Borrowed:
        return self.analysis.borrowed

    @property
    def reading(self) -> Reading:
        return self.analysis.reading

    @cached_property
    def paths(self) -> dict[Tensor, str]:
        return {weight: name for name, weight in self.weights.items()}

    @property
    def stages(self) -> dict[str, str]:
        """The path of each, by role."""
        wiring = self.reading.wiring
        return {str(wiring.roles[part]): part.path for part in wiring.parts} if wiring else {}

    @property
    def is_by_example(self) -> bool:
        """Whether the user's own call is the only one that it takes."""
        return isinstance(self.convention, AsGiven)

    @cached_property
    def given(self) -> Convention | None:
        """The user's own call. Beside other calls only its first result counts, as in those."""
        if self.is_by_example:
            return self.convention
        return as_given(self.borrowed, self.analysis.hints, slice(1)) if self.analysis.hints.example else None

    @property
    def has_formulas(self) -> bool:
        return all(part.form for part in self.reading.parts)

    @property
    def is_read(self) -> bool:
        """Whether its roles are beyond doubt."""
        wiring = self.reading.wiring
        return self.roles is not None and self.has_formulas and (wiring is None or wiring.unreadable is None)

    @property
    def has_ends(self) -> bool:
        """Whether its layers can be called alone."""
        reading = self.reading
        return bool(reading.ends and reading.wiring and self.convention.layout == reading.convention.layout)

    @property
    def masks(self) -> set[str]:
        """Those that it takes, such as `padding.x` and `pairs.self`."""
        masks, channels = self.analysis.masks, self.convention.channels.values()
        padded, paired = (
            {each.site for each in channels if each.padding},
            {each.site for each in channels if each.pairs},
        )
        if masks and masks.heard:
            padded, paired = {*masks.padded}, {*masks.paired}
        streams = {*(SITES[site][1] for site in padded), *self.convention.pad_ids}
        return {f"padding.{stream}" for stream in streams} | {f"pairs.{site}" for site in paired}

    @property
    def idle(self) -> list[str]:
        masks = self.analysis.masks
        return [*masks.idle] if masks and masks.heard else free_arguments(self.convention)

    @property
    def takes_lengths(self) -> bool:
        return any(each.axes == "b" and each.padding for each in self.convention.channels.values())

    @cached_property
    def rounded(self) -> list[bool]:
        """Whether a constant that other code may round otherwise takes part: in the whole, and in the layers alone."""
        whole, layers = (self._constants(trace) for trace in (self.reading.whole, self.reading.trace))
        return [any(not torch.equal(x.bfloat16().to(x), x) for x in each) for each in (whole, layers)]

    @property
    def rounding(self) -> float:
        """Of the constants that it keeps in half precision."""
        constants = [real for each, real in self.own.items() if each not in self.paths]
        return max((torch.finfo(each.dtype).eps for each in constants if each.dtype in HALVES), default=0.0)

    def _constants(self, trace: Trace) -> list[Tensor]:
        weights = {*self.weights.values()}
        stored = [n.value for n in ancestors([trace.output]) if not (n.op or n.streams or n.parameter in weights)]
        return [x for x in stored if x.is_floating_point()]

    def names(self, slot: Slot) -> list[str]:
        return [self.paths[parameter] for parameter in slot.parameters]

    def real(self, slots: Slots) -> Slots:
        """The same weights among the module's real values. They outlast the borrowing."""
        return {
            key: replace(slot, parameters=tuple(self.own[p] for p in slot.parameters)) for key, slot in slots.items()
        }

    def restore(self) -> None:
        """Give the borrowed copies the real values, since reading leaves random ones."""
        for weight in self.weights.values():
            weight.data.copy_(self.own[weight].cpu())

    def draw(self, slots: Slots) -> Slots:
        """Give these weights random values, and return copies of them: two bytes each, and nothing lost."""
        chosen = held(slots)
        randomise([weight for weight in self.weights.values() if weight in chosen], seed=2)
        drawn = {key: slot.read().half() for key, slot in slots.items()}
        for key, slot in slots.items():
            slot.write(drawn[key].double())
        return {key: Slot((value,)) for key, value in drawn.items()}


@contextlib.contextmanager
def opened(
    target: Target, hints: Hints, analyse: Analyse, limit: int, format_1: bool = False, stacks: Sequence[Stack] = ()
) -> Iterator[Side]:
    """Afterwards the module is as it was."""
    name, module = name_of(target), as_module(target)
    if (size := size_of(module, stacks)) > limit:
        raise Unusable(f"{name} has {size:,} parameters, and the limit is {limit:,}.")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(stand_ins(module))
            usable = materialised(module, hints)
            if stacks and usable is not module:
                raise Unlike
            own, unread = _values(usable, module), stood_for(stacks)
            left_out = {path: each for path, each in parameters_in(module).items() if each in unread}
            side = _side(name, analyse(stack.enter_context(borrow(usable, format_1, stacks)), hints), own, left_out)
        except BadHint:
            raise
        except REFUSALS as error:
            if stacks:
                raise Unlike from None
            if isinstance(error, Uncallable):
                cause = f"The likeliest call failed with {describe(error.error)}."
                raise NoCall(f"No way to call {name} was found. {cause} {HINT}") from None
            raise Unusable(f"{name} could not be read: {describe(error)}") from error
        yield side


def parameters_of(module: nn.Module) -> list[nn.Parameter]:
    return [*parameters_in(module).values()]


def _values(usable: nn.Module, module: nn.Module) -> dict[Tensor, Tensor]:
    """`usable` is the module or a copy of it."""
    pairs = zip(parameters_of(usable), parameters_of(module), strict=True)
    return {ours: theirs.detach() for ours, theirs in pairs if not nn.parameter.is_lazy(theirs)}


def _side(name: str, analysis: Analysis, own: Mapping[Tensor, Tensor], left_out: Named) -> Side:
    borrowed, reading, masks = analysis.borrowed, analysis.reading, analysis.masks
    convention = reading.convention
    is_unprobed = masks is None or (reading.faults and not masks.heard)  # the analysis had no use for its masks
    if is_unprobed and not isinstance(convention, AsGiven):
        convention = Blind(borrowed, analysis.hints.heads).read(convention)
    weights = weights_of(borrowed)
    slots, buffers = by_role(reading, weights), in_buffers(reading, borrowed.module)
    borrowed.attributes.weights |= {buffer for _, buffer in buffers.values()}
    slots = slots and slots | {role: Slot((buffer,)) for role, (_, buffer) in buffers.items()}
    own = {**own, **borrowed.attributes.originals}
    return Side(name, analysis, convention, {**weights, **dict(buffers.values())}, slots, own, left_out)

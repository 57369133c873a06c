"""Compare two live modules. They are borrowed one after the other, so that only one is ever held in float64."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..analysis import Analysis, understood
from ..calling.calls import runs_at
from ..calling.hints import Hints
from ..core.case import Sizes
from ..core.causes import one_per_cause
from ..laws.behaviour import dropout_in_eval
from ..reading import sizes
from ..reading.conditions.long_input import on_long_input
from ..reading.parameters import shared
from ..reading.subject import knows_places
from ..runner import _progress, as_module, name_of, size_of
from ..tracing.borrow import Borrowed
from ..tracing.depth import Stack, Unlike, repeats_of, stacks_of, stood_for
from ..tracing.wrappers import stand_ins
from . import matching, roles
from .buffers import Buffers, buffers_of, counterparts, lend, same
from .comparison import Comparison, compared
from .deferred import fetch, is_deferred
from .examples import by_example, with_values_of
from .lengths import lengths_of
from .repeats import Repeat, Repeats, matched, repeats_in
from .resizing import RESIZED, Common, common
from .result import NoCall, Result, Row, Unusable
from .side import Side, Target, opened, parameters_of
from .snapshot import Snapshot, take
from .trials import LONGEST, Trial, plan_for, trials_of
from .vocabulary import fill_further_rows

LIMIT = 1_200_000_000  # parameters on each side that are held in float64
SMALL = 5_000_000  # a larger module is read on a long input only once a long call has differed


@dataclass(frozen=True)
class Given:
    module: Target
    hints: Hints
    stacks: Sequence[Stack] = ()


@dataclass(frozen=True)
class Scope:
    """What the original must be asked. That shows only with the port, so a second round may be needed."""

    far: bool  # whether windows and far buckets are read
    longest: float = math.inf  # that the port takes
    common: Common = Common()
    by_name: bool = False
    by_example: bool = False  # whether one of them takes no call but the user's
    tables: bool = False  # whether the port gets all buffers that have the original's names, and not only learnt ones


@dataclass(frozen=True)
class Original:
    snapshot: Snapshot
    spare: roles.Slots  # its parameters that were not compared, by name
    buffers: Buffers
    state: Mapping[str, Tensor]  # its random weights by name, if `load_state_dict` would take them into the port
    repeats: Repeats


@dataclass(frozen=True)
class Pair:
    comparison: Comparison  # its side is the port, which is still borrowed
    scope: Scope
    original: Original
    buffers: Buffers  # the port's
    lent: Mapping[str, str]  # the original's buffers that it has computed with, by its own names
    rounding: float

    @cached_property
    def repeats(self) -> list[tuple[str, Repeat, Repeat]]:
        return matched(self.original.repeats, self.comparison)

    @property
    def notes(self) -> list[Row]:
        longest = self.scope.longest
        shorter = RESIZED, f"It takes up to {longest} positions, and the original also runs on more."
        stacks = self.comparison.side.borrowed.stacks
        read = [
            (
                "Layers",
                f"{each.kept} of the {len(each.layers)} in `{each.path}` were compared, and the others repeat them.",
            )
            for each in stacks
        ]
        return [*self.scope.common.notes, *[shorter] * (longest < math.inf), *read]


def given(module: Target, hints: Mapping[str, Any] | None, real: bool) -> Given:
    """`real` is whether its own weights are needed."""
    name, parameters = name_of(module), parameters_of(as_module(module))
    if real and any(is_lazy(each) or (each.is_meta and not is_deferred(each)) for each in parameters):
        raise Unusable(f"{name} has lazy or meta parameters, which hold no values yet.")
    return Given(module, Hints(**{key: value for key, value in (hints or {}).items() if key != "allow"}))


def on_a_pair(job: Callable[[Pair], Result], original: Given, port: Given, real: bool) -> Result:
    """With the original's `real` weights, or with random ones. Of layers that repeat, the first ones may be enough."""
    alike = replace(port, hints=with_values_of(port.hints, original.hints.example))
    port = alike if port.hints.example else port
    both = [replace(each, stacks=stacks_of(as_module(each.module))) for each in (original, port)]
    patterns = [sorted(stack.like for stack in each.stacks) for each in both]
    if patterns[0] and patterns[0] == patterns[1] and size_of(as_module(original.module)) >= SMALL:
        with contextlib.suppress(Unlike), _paired(both[0], both[1], real) as pair:
            if any(repeats_of(pair.comparison.side.borrowed.stacks, name) for name in pair.lent):
                raise Unlike
            return job(pair)
    try:
        with _paired(original, port, real) as pair:
            return job(pair)
    except NoCall:
        if not original.hints.example:
            raise
    with _paired(original, alike, real, by_example=True) as pair:
        return job(pair)


def _fetched(one: Given) -> nn.Module:
    """With values for all that is to be held in float64."""
    module, left_out = as_module(one.module), stood_for(one.stacks)
    if (size := size_of(module, one.stacks)) > LIMIT:
        why = "whose layers were not seen to repeat one another alike on both sides"
        raise Unusable(f"{name_of(module)} has {size:,} parameters, and the limit is {LIMIT:,} for a pair {why}.")
    fetch(each for each in parameters_of(module) if each not in left_out)
    return module


@contextlib.contextmanager
def _paired(original: Given, port: Given, real: bool, by_example: bool = False) -> Iterator[Pair]:
    modules = _fetched(original), _fetched(port)
    scope = Scope(far=size_of(modules[0]) < SMALL, by_example=by_example)
    with stand_ins(modules[0]), stand_ins(modules[1]), _progress(name_of(port.module)) as progress:
        while True:
            first = _original(original, modules[1], scope, real, progress)
            snapshot = first.snapshot
            progress("reading the port")
            with _opened(port, scope) as side:
                matching.require_same_inputs(snapshot, side)
                if (needed := _with_weights_of(side, snapshot, scope)) == scope:
                    progress("making the same calls on the port")
                    rounding = max(snapshot.facts.rounding, side.rounding)
                    own = buffers_of(side)
                    lent = counterparts(first.buffers, own, scope.tables)
                    lend(side, {own.real[ours]: first.buffers.real[theirs] for ours, theirs in lent.items()})
                    comparison = _compared(snapshot, side, scope, real, rounding)
                    needed = _with_calls_of(comparison, scope)
                    if real and comparison.failed and _tables_differ(first.buffers, own):
                        needed = replace(needed, tables=True)
                    if needed == scope:
                        progress("naming what was found")
                        yield Pair(comparison, scope, first, own, lent, rounding)
                        return
                    del comparison
            del side, snapshot, first
            scope = needed


def _opened(one: Given, scope: Scope) -> contextlib.AbstractContextManager[Side]:
    if not scope.far or size_of(as_module(one.module)) >= SMALL:
        gc.collect()  # a trace is full of cycles, and holds on to the last module's float64 weights
    return opened(
        one.module,
        one.hints,
        by_example if scope.by_example else partial(_read, far=int(min(scope.longest, sizes.LONGEST)) * scope.far),
        LIMIT,
        stacks=one.stacks,
    )


def _read(borrowed: Borrowed, hints: Hints, far: int) -> Analysis:
    """Windows and far buckets are read too, on an input of up to `far` positions."""
    first = understood(borrowed, hints)
    if first.masks is None:
        return first
    reading = first.reading
    if far and reading.wiring:
        reading, _, _ = on_long_input(borrowed, reading, first.masks, first.any_length, also_masked=False, most=far)
    seen = [*dropout_in_eval(reading.whole), *(shared(borrowed, reading.wiring) if reading.wiring else ())]
    return replace(
        first, reading=reading, findings=(*one_per_cause([*reading.findings, *first.masks.findings, *seen]),)
    )


def _loads_plainly(original: nn.Module, port: nn.Module) -> bool:
    def shapes(module: nn.Module) -> dict[str, object]:
        return {name: is_lazy(each) or each.shape for name, each in module.named_parameters(remove_duplicate=False)}

    return shapes(original) == shapes(port)


def _tables_differ(theirs: Buffers, ours: Buffers) -> bool:
    return not all(same(ours.real[own], theirs.real[name]) for own, name in counterparts(theirs, ours, True).items())


def _original(
    original: Given, port: nn.Module, scope: Scope, real: bool, progress: Callable[[str], object]
) -> Original:
    progress("reading the original")
    loads = _loads_plainly(as_module(original.module), port)
    with _opened(original, scope) as side:
        progress("calling the original")
        by_role = side.roles is not None and not scope.by_name
        slots = scope.common.of(side.roles or {}) if by_role else _used_by_name(side)
        if real:
            side.restore()
        weights = side.real(slots) if real else side.draw(slots)
        held = roles.held(slots)
        spare = {name: slot for name, slot in roles.by_name(side.weights).items() if slot.parameters[0] not in held}
        state = {name: each.detach().float() for name, each in side.weights.items()} if loads and not real else {}
        snapshot = take(side, slots, weights, _trials(side, port, scope), by_role)
        snapshot = replace(snapshot, example=original.hints.example)
        return Original(
            snapshot,
            side.real(spare) if real else {},
            buffers_of(side),
            state,
            repeats_in(side, slots, by_role) if real else {},
        )


def _used_by_name(side: Side) -> roles.Slots:
    """Experts that the traced call did not choose must go along, so an unread module's weights all count."""
    held = roles.held(side.roles) if side.roles is not None and side.is_read else {*side.weights.values()}
    return {name: slot for name, slot in roles.by_name(side.weights).items() if slot.parameters[0] in held}


def _trials(side: Side, port: nn.Module, scope: Scope) -> Iterator[Trial]:
    """Neither gradients nor what stands in for an argument that is left out bear on what the weights mean."""
    plan, shared = plan_for(side), scope.common
    plan = replace(plan, convention=replace(plan.convention, widths=shared.words(side)))
    plan = replace(plan, sides=["right"]) if knows_places(side.reading) else plan  # a gap would move later words
    logits = min((rows for key, rows in shared.rows.items() if roles.is_head(key)), default=0)
    for trial in trials_of(side, plan, [length for length in lengths_of(side, [port]) if length <= scope.longest]):
        masked = bool(trial.case.padding or trial.case.pairs)
        if not (trial.only or (masked and trial.layers)):
            if trial.given and (shared.headless or logits):
                continue
            headless = shared.headless or (
                trial.name == LONGEST and side.is_read and side.has_ends and not scope.by_name
            )
            yield replace(trial, gradients=False, staged=trial.staged and not masked, headless=headless, logits=logits)


def _with_weights_of(side: Side, snapshot: Snapshot, scope: Scope) -> Scope:
    if snapshot.facts.by_role and not (side.is_read and snapshot.facts.is_read):
        names = {name for own in snapshot.facts.names.values() for name in own}
        return replace(scope, by_name=names <= side.weights.keys())
    return replace(scope, common=common(snapshot, side)) if scope.common == Common() else scope


def _compared(snapshot: Snapshot, side: Side, scope: Scope, real: bool, rounding: float) -> Comparison:
    if real:
        side.restore()
    if not snapshot.facts.by_role or side.roles is None:
        return compared(snapshot, side, [matching.by_name(snapshot, side)], rounding)
    fill_further_rows(side, snapshot, scope.common)
    return compared(snapshot, side, matching.by_role(snapshot, side, scope.common.of(side.roles)), rounding)


def _with_calls_of(comparison: Comparison, scope: Scope) -> Scope:
    side, long = comparison.side, next((each for each in comparison.outcomes if each.trial.name == LONGEST), None)
    if long and long.raised:
        shorter = (length for length in lengths_of(side) if length < long.trial.case.sizes.length)
        longest = next((n for n in shorter if runs_at(side.borrowed, side.convention, Sizes(1, n, n))), scope.longest)
        return replace(scope, longest=longest)
    return replace(scope, far=True) if long and long.differs else scope

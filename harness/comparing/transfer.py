"""`transfer`: carry trained weights from one module to another that computes the same in other words."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..core.weights import Slot
from ..reports.data import Data
from ..reports.wording import some
from ..runner import _progress
from ..tracing.exclusive import exclusive
from . import roles
from .compare import Hinted, judged
from .comparison import Comparison
from .deferred import is_deferred, values_of
from .matching import value_of
from .pair import Pair, given, on_a_pair
from .repeats import at_full_depth
from .resizing import RESIZED
from .result import BY_NAME, Result, Row, Unusable, warned
from .side import Side
from .vocabulary import further_words

LEFT = "Not carried"
NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")

Values = dict[str, tuple[Tensor, Tensor]]  # by name: a real parameter, and what it is to hold
Store = Callable[[dict[str, Tensor]], None]


def transfer(old: nn.Module, new: nn.Module, *, old_hints: Hinted = None, new_hints: Hinted = None) -> Result:
    """Give `new` the weights of `old`, whatever their names and packing, once both give the same outputs with them.

    Otherwise raise ValueError with the differences, and leave `new` as it was. The hints are those of `check`.
    """
    with exclusive():
        if not (result := transferring(old, new, old_hints, new_hints)):
            raise Unusable(result)
        return warned(result, LEFT, RESIZED)


def transferring(
    old: nn.Module, new: nn.Module, old_hints: Hinted, new_hints: Hinted, store: Store | None = None
) -> Result:
    """`store` gets the values of deferred parameters, one layer at a time."""
    for module in old, new:
        if not isinstance(module, nn.Module):
            raise TypeError(f"got {type(module).__name__}, expected a torch.nn.Module")
    both = given(old, old_hints, True), given(new, new_hints, True)
    return on_a_pair(partial(_transferred, store=store), *both, real=True)


def _transferred(pair: Pair, store: Store | None) -> Result:
    words = [*pair.scope.common.cut, *further_words(pair.comparison)] if pair.comparison.agrees else []
    if not (result := judged(pair, words, "has the weights of")):
        return replace(result, title=f"{result.title}. Nothing was transferred.")
    side, held = pair.comparison.side, roles.held(pair.comparison.fit.slots)
    # What no output depends on, such as a second head, has no role and can only go by name.
    unfilled = {name: each for name, each in side.weights.items() if each not in held}
    spare = pair.original.spare
    named = [name for name, slot in spare.items() if name in unfilled and unfilled[name].shape == slot.shape]
    for name in named:
        unfilled[name].data.copy_(spare[name].read().cpu())
    first = {side.paths[each]: (side.own[each], each) for each in (*held, *(unfilled[name] for name in named))}
    with _progress(side.name) as progress:
        for layer in _further_layers(pair, progress) if _may_overflow(pair) else ():  # before anything is written
            _require_range(side, layer)
        _require_range(side, first)
        _write(first, store)
        for layer in _further_layers(pair, progress):
            _write(layer, store)
    mapping = list(_mapping(at_full_depth(pair.comparison, pair.repeats)))
    said = [("Mapping", _in_lines(mapping)), *result.rows, *_bridged(pair), *_left(spare, unfilled, named)]
    return replace(result, rows=said + _carry_buffers(pair), mapping=mapping)


def _further_layers(pair: Pair, progress: Callable[[str], object]) -> Iterator[Values]:
    """One at a time, arranged as the first ones were."""
    layers = [[*own] for _, own in itertools.groupby(pair.repeats, lambda each: each[2].layer)]
    for number, own in enumerate(layers, 1):
        progress(f"further layer {number} of {len(layers)}")
        values: Values = {}
        for _, theirs, ours in own:
            value = value_of(theirs.slot).reshape(ours.slot.shape)
            for name, real in zip(ours.names, ours.slot.parameters, strict=True):
                wide = (
                    torch.float64
                    if theirs.slot.offset or ours.slot.offset
                    else torch.promote_types(value.dtype, real.dtype)
                )
                values[name] = values.get(name) or (real, values_of(real).cpu().to(wide, copy=True))
            replace(ours.slot, parameters=tuple(values[name][1] for name in ours.names)).write(value.to(wide))
        yield values


def _may_overflow(pair: Pair) -> bool:
    largest = ([torch.finfo(each.slot.parameters[0].dtype).max for each in both] for _, *both in pair.repeats)
    return any(theirs > 2 * ours for theirs, ours in largest)


def _require_range(side: Side, values: Values) -> None:
    for name, (real, value) in values.items():
        limit = torch.finfo(real.dtype).max
        if max(map(abs, value.detach().aminmax())) > limit and (value[value.isfinite()].abs() > limit).any():
            raise Unusable(f"The weights for `{name}` are too large for the dtype of {side.name}.")


def _write(values: Values, store: Store | None) -> None:
    """Into the module's real tensors. Each is cast on the CPU, moved, and read back."""
    cast = ((name, real, wide.detach().to(real.dtype)) for name, (real, wide) in values.items())
    stored = {}
    for name, real, value in cast:
        if store and is_deferred(real):
            stored[name] = value
            continue
        with torch.inference_mode(real.is_inference()):
            real.detach().copy_(value.to(real.device))
        if not (torch.equal(real.cpu(), value) or torch.allclose(real.cpu(), value, 0, 0, equal_nan=True)):
            raise RuntimeError(f"`{name}` on {real.device} does not hold what was written")
    if store and stored:
        store(stored)


def _carry_buffers(pair: Pair) -> list[Row]:
    theirs, ours = pair.original.buffers, pair.buffers
    for own, name in pair.lent.items():
        with torch.inference_mode(ours.real[own].is_inference()):
            ours.real[own].copy_(theirs.real[name].cpu().to(ours.real[own].dtype))
    said = [("Buffers", f"{some([*pair.lent], 4)} got the original's values.")] if pair.lent else []
    kept = [name for name in ours.real if name not in pair.lent]
    said += [("Own buffers", f"{some(kept, 4)} stayed as the new module made them.")] if kept else []
    left = [name for name in theirs.learnt if name not in pair.lent.values()]
    return said + ([(LEFT, f"The learnt buffers {some(left, 3)} of the old module.")] if left else [])


def _mapping(comparison: Comparison) -> Iterator[Data]:
    hows: dict[str, str] = {}
    for key, slot in comparison.fit.slots.items():
        names = {"from": comparison.snapshot.facts.names[key], "to": comparison.side.names(slot)}
        hows[key] = hows.get(comparison.like.get(key, "")) or _how(comparison.snapshot.weights[key], slot)
        yield {"role": key, **names, "how": hows[key]}


def _how(source: Slot, target: Slot) -> str:
    if source.offset != target.offset:
        return f"{'plus' if source.offset > target.offset else 'minus'} {abs(source.offset - target.offset):g}"
    if isinstance(source.index, slice) and isinstance(target.index, slice):
        return "copied"
    theirs, ours = (each.positions().flatten() for each in (source, target))
    return "copied" if torch.equal(theirs - theirs[0], ours - ours[0]) else "rearranged"


def _in_lines(mapping: list[Data]) -> str:
    """One line stands for all layers, and for all experts."""

    def starred(names: list[str], role: str) -> str:
        count = len(NUMBER.findall(role))
        return " + ".join(NUMBER.sub("*", name, count) if count else name for name in names)

    lines = (f"{starred(e['from'], e['role'])} -> {starred(e['to'], e['role'])} ({e['how']})" for e in mapping)
    return "\n".join(dict.fromkeys(lines))


def _bridged(pair: Pair) -> Iterator[Row]:
    comparison = pair.comparison
    side, slots, names = comparison.side, comparison.fit.slots, comparison.snapshot.facts.names
    for head in filter(roles.is_head, slots if comparison.fit.by_role else ()):
        for table in (key for key in slots if roles.is_words(key) and names[key] == names[head]):
            if slots[head].start != slots[table].start:
                yield (
                    "Untied",
                    f"`{side.names(slots[head])[0]}` got a copy of `{names[head][0]}`, which served as both.",
                )
                break
    if any(
        slots[key].shape.numel() < slots[key].parameters[0].numel() for key in pair.scope.common.rows if key in slots
    ):
        yield RESIZED, "Further words got the mean row and further positions zero. Train them before you use them."
    if pair.scope.common.headless:
        yield "Head", "Only one of them has a head, so they were compared up to the last layer."


def _left(spare: roles.Slots, unfilled: Mapping[str, Tensor], named: list[str]) -> Iterator[Row]:
    if named:
        yield BY_NAME, f"{some(named, 3)}, which no output could confirm."
    for whose, names in ("old", spare), ("new", unfilled):
        if left := [name for name in names if name not in named]:
            yield LEFT, f"{some(left, 3)} of the {whose} module, which the other has no counterpart of."

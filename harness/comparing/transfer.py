"""`transfer`: carry trained weights from one module to another that computes the same in other words."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from ..core.weights import Slot
from ..reports.data import Data
from ..reports.wording import some
from ..tracing.exclusive import exclusive
from . import roles
from .compare import Hinted, judged
from .pair import Pair, given, paired
from .resizing import RESIZED
from .result import BY_NAME, Result, Row, Unusable, warned
from .side import Side
from .vocabulary import further_words

LEFT = "Not carried"
NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def transfer(old: nn.Module, new: nn.Module, *, old_hints: Hinted = None, new_hints: Hinted = None) -> Result:
    """Give `new` the weights of `old`, whatever their names and packing, once both give the same outputs with them.

    Otherwise raise ValueError with the differences, and leave `new` as it was. The hints are those of `check`.
    """
    with exclusive():
        if not (result := transferring(old, new, old_hints, new_hints)):
            raise Unusable(result)
        return warned(result, LEFT, RESIZED)


def transferring(old: nn.Module, new: nn.Module, old_hints: Hinted, new_hints: Hinted) -> Result:
    for module in old, new:
        if not isinstance(module, nn.Module):
            raise TypeError(f"got {type(module).__name__}, expected a torch.nn.Module")
    with paired(given(old, old_hints, True), given(new, new_hints, True), real=True) as pair:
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
        _write(side, [*held, *(unfilled[name] for name in named)])
        mapping = list(_mapping(pair))
        said = [("Mapping", _in_lines(mapping)), *result.rows, *_bridged(pair), *_left(spare, unfilled, named)]
        said += _carry_buffers(pair)
        return replace(result, rows=said, mapping=mapping)


def _write(side: Side, parameters: list[Tensor]) -> None:
    """From the borrowed copies into the module's real tensors. Each is cast on the CPU, moved, and read back."""
    for parameter in parameters:
        limit = torch.finfo(side.own[parameter].dtype).max
        if (
            max(map(abs, parameter.detach().aminmax())) > limit
            and (parameter[parameter.isfinite()].abs() > limit).any()
        ):
            raise Unusable(f"The weights for `{side.paths[parameter]}` are too large for the dtype of {side.name}.")
    for parameter in parameters:
        real = side.own[parameter]
        value = parameter.detach().to(real.dtype)
        with torch.inference_mode(real.is_inference()):
            real.copy_(value.to(real.device))
        if not (torch.equal(real.cpu(), value) or torch.allclose(real.cpu(), value, 0, 0, equal_nan=True)):
            raise RuntimeError(f"`{side.paths[parameter]}` on {real.device} does not hold what was written")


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


def _mapping(pair: Pair) -> Iterator[Data]:
    comparison = pair.comparison
    for key, slot in comparison.fit.slots.items():
        names = {"from": comparison.snapshot.facts.names[key], "to": comparison.side.names(slot)}
        yield {"role": key, **names, "how": _how(comparison.snapshot.weights[key], slot)}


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

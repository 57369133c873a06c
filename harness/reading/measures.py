"""What the clauses about today's designs are shown of a module: its rotations, groups, windows and mixtures."""

import contextlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ..core.case import Sizes
from ..core.compare import COARSE, difference
from ..core.formula import Attention
from ..core.measured import Measured
from ..core.subject import Subject
from ..core.weights import members
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, Widen, leaves
from ..tracing.origins import Origins
from ..tracing.trace import traced
from .masks.listener import hidings
from .masks.read import Masks
from .parts.attention.read import site_of
from .parts.feedforward.experts_cut import ExpertsCut
from .parts.part import Part
from .wiring.reading import Reading


def measured(borrowed: Borrowed, reading: Reading, masks: Masks, subject: Subject) -> tuple[Measured, ...]:
    parts = [part for part in reading.attentions if part.inside and part.inside.features.key_of]
    reaches = _reaches(borrowed, reading, masks, subject) if masks.heard and any(map(_window, parts)) else {}
    found = []
    for part in parts:
        assert part.inside and reading.wiring
        features, heads = part.inside.features, part.inside.features.layout.heads
        turning = heads and site_of(part) != "cross" and (heads.queries.mixes or heads.keys.mixes)
        turning = turning and not any(getattr(step, "plane", ()) for step in part.found.steps)
        turns = (dense(heads.queries), dense(heads.keys)) if heads and turning and part.form else None
        name = reading.wiring.roles[part]
        found.append(Measured(name, features.key_of, features.value_of, reaches.get(part, ()), _window(part), turns))
    return tuple(found)


def mixtures(borrowed: Borrowed, reading: Reading) -> tuple[Callable[[Tensor], Tensor], ...]:
    """The first block of experts that is a module of its own, and can be called alone."""
    modules = members(borrowed.module)
    for part in (part for part in reading.parts if isinstance(part.cut, ExpertsCut)):
        module, x = modules.get(part.path), part.sources[0][1]
        with contextlib.suppress(*REFUSALS):
            callable_alone = isinstance(module, nn.Module) and x is not None and part.cut.output is not None
            if callable_alone and difference(_mixed(module, x), part.cut.output) <= COARSE:  # type: ignore[arg-type]
                return (partial(_mixed, module),)  # type: ignore[arg-type]
    return ()


def _mixed(module: nn.Module, x: Tensor) -> Tensor:
    with Widen(), torch.no_grad():
        return next(leaves(module(x.clone()))).view(x.shape)  # type: ignore[no-any-return]


def _window(part: Part) -> int | None:
    return part.form.built_in.window if isinstance(part.form, Attention) and part.form.built_in else None


def _reaches(borrowed: Borrowed, reading: Reading, masks: Masks, subject: Subject) -> dict[Part, tuple[Tensor, ...]]:
    """Just past the widest window: without a mask, and with one that hides nothing."""
    length = max(_window(part) or 0 for part in reading.attentions) + 2
    case = subject.case(0, Sizes(2, length + (length == 2), length), masked=False)
    clear = {stream: torch.zeros(2, case.sizes.of(stream), dtype=torch.bool) for stream in subject.padded}
    found: dict[Part, tuple[Tensor, ...]] = {}
    for each in [case, *[case.with_masks(clear)] * bool(clear)]:
        with contextlib.suppress(*REFUSALS):
            seen = hidings(reading.attentions, traced(borrowed, reading.body(masks.convention), each)) or []
            for part, (hiding, _) in zip(reading.attentions, seen, strict=False):
                found[part] = (*found.get(part, ()), ~hiding.hidden[0, 0])
    return found


def dense(origins: Origins) -> Tensor:
    """[position, final feature, projected feature], of the last head in the first row."""
    index, factor = origins.index[0, -1], origins.factor[0, -1]
    features, place = index.unique(return_inverse=True)
    dense = factor.new_zeros(*index.shape[:2], len(features)).scatter_add_(2, place, factor)
    return dense[..., features >= 0]

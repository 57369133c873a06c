"""Tables of rotary angles, for a layer or an attention that is handed them by its model."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..core.case import Case
from .convention import Filler
from .hints import stated

Change = Callable[[Tensor], Tensor]
SPREADS: list[Change] = [lambda a: a.repeat(1, 2), lambda a: a, lambda a: a.repeat_interleave(2, -1)]
AXES: list[Change] = [lambda a: a, lambda a: a[None], lambda a: a[:, None], lambda a: a[None, :, None]]
STATES_HEAD_WIDTH = re.compile(r"head_?(dim|size)|d_?(head|k)$|dim_head|rot\w*_dim|rope\w*_(dim|elem)", re.I).search
FORMS: dict[str, list[Callable[[Tensor], Any]]] = {  # by the argument's name, where the first match counts
    r"cos_?sin|position_embeddings|^(rope|rotary|rot)(_\w*(emb|cache)\w*)?$": [
        lambda a: (a.cos(), a.sin()),
        lambda a: torch.polar(torch.ones_like(a), a),
        lambda a: a,
    ],
    r"(^|_)cos": [torch.cos],
    r"(^|_)sin": [torch.sin],
    r"freq|cis$": [
        lambda a: torch.polar(torch.ones_like(a), a),
        lambda a: torch.stack([a.cos(), a.sin()], -1),
        lambda a: a,
    ],
}


def angles(length: int, width: int) -> Tensor:
    return torch.arange(length)[:, None] * 10_000 ** -(torch.arange(0, width, 2) / width)


def table_arguments(module: nn.Module, names: Iterable[str]) -> Iterator[dict[str, Filler]]:
    """Each usual way to fill those of the names that ask for such a table."""
    forms = {
        name: own for name in names if (own := next((f for p, f in FORMS.items() if re.search(p, name, re.I)), []))
    }
    widths = dict.fromkeys(value for name, value in stated(module) if STATES_HEAD_WIDTH(name) and value % 2 == 0)
    for width in widths if forms else ():
        for number in range(max(map(len, forms.values()))):
            for spread, axes in ((spread, axes) for axes in AXES[:3] for spread in SPREADS):
                make = partial(_table, width=width, spread=spread, axes=axes)
                yield {name: Filler(partial(make, form=own[number % len(own)])) for name, own in forms.items()}


def _table(case: Case, width: int, spread: Change, axes: Change, form: Callable[[Tensor], Any]) -> Any:
    return form(axes(spread(angles(case.sizes.length, width))))

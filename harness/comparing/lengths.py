"""How long a call two modules are compared on, and which of the sizes that they state lie beyond it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from ..calling.hints import stated
from ..judging.description import STATES_REACH
from ..reading.sizes import lengths_to_try
from ..reports.wording import some
from .result import NOT_CHECKED, Row
from .side import Side

# Past such a length a module computes otherwise. Past a plain context it was never meant to run.
IS_SWITCH = re.compile("window|chunk_size|original_max_pos", re.IGNORECASE).search
FARTHEST = 8200  # positions
# The scores in one attention, and the positions times the weights. A switch is worth more than a context.
FOR_A_CONTEXT, FOR_A_SWITCH = (2**25, 10**10), (150_000_000, 10**11)


def lengths_of(side: Side, others: Sequence[nn.Module] = ()) -> list[int]:
    """Those that a long call may have, longest first: also just past what it or the `others` state, if affordable."""
    modules = side.borrowed.module, *others
    reaches = {value for each in modules for name, value in stated(each) if STATES_REACH(name)}
    far = {min(reach + by, _most(side, FOR_A_CONTEXT)) for reach in reaches for by in (0, 2)}
    far |= {value + 2 for value in switches_of(modules).values() if value + 2 <= _most(side, FOR_A_SWITCH)}
    far |= {side.analysis.hints.longest or 0}
    near = lengths_to_try(side.borrowed, side.convention.sizes.memory_length)
    return sorted({*near, *(length for length in far if length > near[0])}, reverse=True)


def _most(side: Side, budget: tuple[int, int]) -> int:
    heads = max((part.inside.features.heads for part in side.reading.attentions if part.inside), default=16)
    weights = sum(each.numel() for each in side.borrowed.parameters)
    scores, work = budget
    return side.analysis.hints.longest or min(FARTHEST, math.isqrt(scores // heads), work // max(weights, 1))


def switches_of(modules: Iterable[nn.Module]) -> dict[str, int]:
    """Those that lie within their own module's context."""
    found: dict[str, int] = {}
    for numbers in ([*stated(each)] for each in modules):
        contexts = [value for name, value in numbers if STATES_REACH(name) and not IS_SWITCH(name)]
        within = ((name, n) for name, n in numbers if IS_SWITCH(name) and 0 < n < max(contexts, default=math.inf))
        found |= dict(sorted(within, key=lambda each: each[1]))
    return found


def unreached(side: Side, switches: Mapping[str, int], longest: int) -> dict[str, int]:
    """Those that no call has passed, though a longer call was only too costly."""
    if "x" in side.convention.shapes or side.is_by_example:
        return {}
    most = _most(side, FOR_A_SWITCH)
    return {name: value for name, value in switches.items() if value >= longest and value + 2 > most}


def said_of(beyond: Mapping[str, int], longest: int, command: str) -> Row:
    names, needed = some([f"{name} = {value:,}" for name, value in beyond.items()], 3), max(beyond.values()) + 2
    advice = f"{command} with --longest {needed} (longest={needed}), or with a smaller number to gate on the rest."
    return NOT_CHECKED, f"{names}, since the longest call has {longest:,} positions. {advice}"

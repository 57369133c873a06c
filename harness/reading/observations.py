"""The probes that need no formula and no mask: of parameters and of state."""

import re
from collections.abc import Iterator

import torch

from ..calling.convention import Convention
from ..calling.hints import BadHint, Hints
from ..core.case import SITES, Case
from ..core.causes import FLOAT32, Finding
from ..core.compare import EXACT
from ..core.weights import members
from ..laws import behaviour
from ..tracing.borrow import Borrowed
from ..tracing.graph import ancestors
from . import parameters
from .parts.attention.cut import AttentionCut
from .parts.attention.heads import HEAD_COUNT
from .parts.gains import FOLDED, LAYER_SCALE
from .parts.modulation import CONDITIONED, MODULATED
from .parts.part import Deviation, Part
from .parts.positions.causes import LEARNED
from .parts.projection import is_weighted
from .wiring.ends import is_product
from .wiring.reading import Reading

ACROSS_POSITIONS = {
    "conv1d",
    "cumsum",
    "stack",
    "setitem",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "fft_fft",
    "fft_fft2",
}
STATES_HEADS = re.compile(r"(n|num|nb|number)?_?(of_)?(attention_|attn_)?heads?(_num|_count)?|h", re.I).fullmatch


def is_worth_probing(reading: Reading) -> bool:
    """Also a module of unknown layers, if it has weights and its positions can meet."""
    nodes = reading.whole.nodes
    mixes = any(is_product(node) or (node.op in ACROSS_POSITIONS and node.streams) for node in nodes)
    is_model = mixes and any(map(is_weighted, nodes))
    return bool(reading.kind or reading.attentions or is_model)


def observations(borrowed: Borrowed, reading: Reading, hints: Hints) -> Iterator[Finding]:
    convention, whole = reading.convention, reading.whole
    yield from _head_counts(borrowed, reading, hints.heads)
    yield from parameters.hidden(borrowed)
    yield from parameters.built_in_forward(borrowed, whole)
    yield from parameters.shared(borrowed, reading.wiring) if reading.wiring else ()
    yield from parameters.unused(borrowed, reading)
    yield from parameters.table_left_behind(borrowed, whole) if reading.encodings else ()
    yield from behaviour.dropout_in_eval(whole)
    yield from behaviour.state_kept(borrowed, convention, *(_padded(convention, seed) for seed in (1, 2)))
    yield from behaviour.input_changed(borrowed, convention, convention.case(1))
    if reading.kind == "positional" and reading.encodings["x"].positions.learned:
        yield LEARNED.seen()
    made = [each for each in ancestors(reading.trace.nodes) if each.op in (FOLDED, CONDITIONED)]
    if modulated := [each.place for each in made if each.op == CONDITIONED]:
        yield MODULATED.seen("", "", dict.fromkeys(modulated))
    if gained := [each.place for each in made if each.op == FOLDED and each.parents[1].op != CONDITIONED]:
        yield LAYER_SCALE.seen("", "", dict.fromkeys(gained))
    if reading.error > EXACT:
        yield FLOAT32.seen(f"{reading.error:.0e}")


def _padded(convention: Convention, seed: int) -> Case:
    """Under padding that differs with the seed, since a mask may be what is kept."""
    case = convention.case(seed)
    streams = {SITES[each.site][1] for each in convention.channels.values() if each.padding}
    lengths = {stream: case.sizes.of(stream) for stream in streams}
    return case.with_masks(
        {s: (torch.arange(n) >= max(n - seed, 1)).expand(len(case.x), -1) for s, n in lengths.items()}
    )


def stated_heads(borrowed: Borrowed, part: Part, hint: int | None) -> list[int]:
    own = vars(members(borrowed.module).get(part.path, borrowed.module))
    return [hint] if hint else [value for name, value in own.items() if STATES_HEADS(name) and type(value) is int]


def _head_counts(borrowed: Borrowed, reading: Reading, hint: int | None) -> Iterator[Finding]:
    """A module that states its number of heads should compute with that many."""
    for part in reading.attentions:
        if not (part.inside and reading.wiring and isinstance(part.cut, AttentionCut)):
            continue
        found, width = part.inside.features.heads, part.inside.features.projected["q"].numel()
        if hint and width % hint:
            raise BadHint(f"heads is {hint}, which does not divide the width {width}")
        stated = stated_heads(borrowed, part, hint)
        if (
            stated
            and found not in stated
            and len(part.cut.firsts) <= 3
            and all(each.cause.local for each in part.found.faults)
        ):
            detail = f"{found} head{'s' * (found > 1)}, not {stated[0]}"
            deviation = Deviation(HEAD_COUNT, detail, {}, (), "Observed by following each feature to the scores.")
            yield part.finding(deviation, reading.wiring.roles[part])

"""The ways in which a sinusoidal table departs from the formula."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ....core.causes import Cause
from ....core.formula import Sinusoid, unchanged
from ..fit import Fit, changed, solve, together, ways
from ..part import Deviation

FORMULA = "It should be PE(p, 2i) = sin(p / 10000^(2i / width)) and PE(p, 2i + 1) = cos(p / 10000^(2i / width))."

EXPONENT = Cause(
    "positions.exponent",
    "The exponent is {not 2i / width}.",
    FORMULA,
    "With `i = arange(0, width, 2)`, the exponent is `i / width` for both the sine and the cosine.",
    ways={
        "doubled: 4i / width, as when an index that steps by two is doubled again": [
            {"exponent": lambda channel, pair, width: 4 * pair / width}
        ],
        "doubled: 2 * channel / width, which counts channels where the formula counts pairs": [
            {"exponent": lambda channel, pair, width: 2 * channel / width}
        ],
        "channel / width, so each cosine has another frequency than its sine": [
            {"exponent": lambda channel, pair, width: channel / width}
        ],
        "halved: i / width, which equals a base of 100": [{"exponent": lambda channel, pair, width: pair / width}],
        "rounded down by an integer division": [
            {"exponent": lambda channel, pair, width: 2 * pair // width},
            {"exponent": lambda channel, pair, width: 2 * channel // width},
            {"exponent": lambda channel, pair, width: 4 * pair // width},
        ],
        "never divided by the width, or divided outside the power": [
            {"exponent": lambda channel, pair, width: 2.0 * pair},
            {"exponent": lambda channel, pair, width: 2 * pair - math.log(width, 10000)},
            {"exponent": lambda channel, pair, width: 2 * pair + math.log(width, 10000)},
        ],
    },
    local=True,
)
ANGLE = Cause(
    "positions.angle",
    "The angle is {not the position over base^exponent}.",
    FORMULA,
    "Divide the position by `10000 ** exponent`, or multiply it by `exp(-log(10000) * exponent)`.",
    ways={
        "the position times base^exponent, as when a minus sign is lost": [{"angle": lambda p, e, base: p * base**e}],
        "computed with base and exponent exchanged": [
            {"angle": lambda p, e, base: p * e**base},
            {"angle": lambda p, e, base: p * (e * math.log(base)).neg()},
        ],
        "(position / base)^exponent": [{"angle": lambda p, e, base: (p / base) ** e}],
        "the position itself in every channel": [{"angle": lambda p, e, base: p + 0 * e}],
    },
    local=True,
)
WAVES = Cause(
    "positions.waves",
    "The table has {other waves than alternating sines and cosines}.",
    FORMULA,
    "Write sines to `pe[:, 0::2]` and cosines to `pe[:, 1::2]`.",
    ways={
        "sines in all channels": [{"waves": (torch.sin, torch.sin)}],
        "cosines in all channels": [{"waves": (torch.cos, torch.cos)}],
        "zeros in every second channel": [
            {"waves": waves}
            for wave in (torch.sin, torch.cos)
            for waves in ((wave, torch.zeros_like), (torch.zeros_like, wave))
        ],
        "raw angles in some channels": [
            {"waves": waves} for waves in ((unchanged, unchanged), (torch.sin, unchanged), (unchanged, torch.cos))
        ],
    },
    local=True,
)
BASE = Cause(
    "positions.base",
    "The base is {another number}, not 10000.",
    FORMULA,
    "Use 10000, or allow this cause if you meant it.",
    local=True,
)
GAIN = Cause(
    "positions.gain",
    "The table is added {several} times.",
    "It should be added once, after any scaling of the words.",
    "Scale the embeddings first, then add the table once.",
    local=True,
)
ARRANGED = Cause(
    "positions.arrangement",
    "The table has {its sines and cosines in another order}.",
    "The paper interleaves them, sine first. A trained model can use either.",
    "Nothing to change.",
    "variant",
    ways={
        "its sines and cosines in two halves": [
            {"halves": True},
            {"halves": True, "waves": (torch.cos, torch.sin)},
            {"halves": True, "exponent": lambda channel, pair, width: pair / max(width // 2 - 1, 1)},
        ],
        "each cosine before its sine": [{"waves": (torch.cos, torch.sin)}],
    },
)
DEVIATIONS = ways(ARRANGED, EXPONENT, ANGLE, WAVES)
ANY_BASE = tuple(10.0 ** (power / 2) for power in range(1, 19))


def table_error(form: Sinusoid, table: Tensor) -> float:
    """Relative to each angle, because a float32 table is off by one rounding of it."""
    angles = replace(form, waves=(unchanged, unchanged), gain=1.0)(*table.shape).abs()
    error = float(((form(*table.shape) - table).abs() / (1 + angles.clamp(max=1e5)) / abs(form.gain)).max())
    return error if math.isfinite(error) else math.inf


def table_fits(table: Tensor) -> Iterator[Fit[Sinusoid]]:
    def fit(base: Sinusoid, *deviations: Deviation) -> Fit[Sinusoid]:
        return Fit(base, deviations, table_error(changed(base, deviations), table))

    bases = [Sinusoid(first=first) for first in range(3)]
    for count in range(3):
        yield from (fit(base, *chosen) for base in bases for chosen in together(DEVIATIONS, count))
        for chosen in together(DEVIATIONS, count - 1) if count else ():
            form = changed(Sinusoid(), chosen)
            gain = float(f"{table.norm() / form(*table.shape).norm():.7g}") or 1.0
            yield fit(bases[0], *chosen, Deviation(GAIN, f"{gain:.4g}", {"gain": gain}))
            base, _ = solve(lambda base: table_error(replace(form, base=base), table), ANY_BASE)  # noqa: B023
            yield fit(bases[0], *chosen, Deviation(BASE, f"{base:g}", {"base": base}))

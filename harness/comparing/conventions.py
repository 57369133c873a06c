"""What a caller, or a checkpoint, must get right for one side, in words."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from ..core.case import SITES
from ..tracing.ops import Widen, leaves
from .result import CONVENTION, Row
from .side import Side
from .trials import INPUTS, MASKS, Trial, spread


def inputs(side: Side) -> dict[str, str]:
    tokens = side.convention.tokens
    return {stream: "token ids" if stream in tokens else f"width {n}" for stream, n in side.convention.widths.items()}


def calling(side: Side) -> dict[str, str]:
    convention = side.convention
    numbers = {name: f"`{name}`, argument {number}" for number, name in enumerate(convention.parameters, 1)}
    uses = [(INPUTS[stream], numbers[name]) for name, stream in convention.streams.items()]
    for name, each in convention.channels.items():
        carried = [f"padding.{SITES[each.site][1]}"] * each.padding + [f"pairs.{each.site}"] * each.pairs
        uses += [(MASKS[mask], f"{numbers[name]} ({each})") for mask in carried]
    uses += [(f"{INPUTS[stream]}'s pad id", str(pad_id)) for stream, pad_id in convention.pad_ids.items()]
    words = {label: " and ".join(use for other, use in uses if other == label) for label, _ in uses}
    return {"layout": convention.layout} | words


def returned(side: Side, trial: Trial) -> dict[str, str]:
    convention, results = side.convention, []

    def noted(*args: Any, **kwargs: Any) -> Any:
        results.append(convention.function(*args, **kwargs))
        return results[-1]

    side.borrowed.reset()
    with Widen(), torch.no_grad():
        replace(convention, function=noted)(spread(trial.copy(), convention.widths))
    shapes = [str(list(tensor.shape)) for tensor in leaves(results[0])]
    return {"result": " ".join([type(results[0]).__name__, *shapes[:1]])}


def storing(side: Side) -> dict[str, str]:
    """How it lays out its weights, by topic. Roles see through all of this."""
    said = [item for part in side.reading.parts for item in part.found.conventions.items()]
    return {topic: " and ".join(sorted({each for own, each in said if own == topic})) for topic, _ in said}


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> Iterator[Row]:
    for what in {**before, **now}:
        if before.get(what) != now.get(what):
            yield CONVENTION, f"The {what} was {before.get(what, 'none')}. It is now {now.get(what, 'none')}."

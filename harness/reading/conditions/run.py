"""Run the layers, the positions and the whole model under each condition, and say what that covers."""

from dataclasses import dataclass, replace

from ...calling.calls import runs_at
from ...calling.convention import UNBATCHED
from ...core.case import Condition
from ...core.causes import Finding
from ...tracing.borrow import Borrowed
from ..masks.read import Masks
from ..sizes import ONE_POSITION
from ..subject import layers_subject
from ..wiring.reading import Reading
from .conditions import modes, odd_sizes
from .layers import stress_layers
from .long_input import on_long_input
from .positions import stress_positions
from .whole import looks_causal, stress_whole

SMALL = 1_000_000  # parameters; a larger module gets fewer long calls


@dataclass(frozen=True)
class Stressed:
    reading: Reading  # with what only a long input shows
    findings: tuple[Finding, ...]
    longest: int
    causal: bool  # as its output shows
    not_exercised: tuple[str, ...] = ()


def stress(borrowed: Borrowed, reading: Reading, masks: Masks, any_length: bool, so_far: list[Finding]) -> Stressed:
    convention, causal = masks.convention, layers_subject(borrowed, reading, masks).causal
    # A fault that mixes rows or positions would show again under every condition.
    if convention.is_size_bound or any(each.severity == "fault" and not each.cause.local for each in so_far):
        return Stressed(reading, (), convention.sizes.length, causal, ("other modes and sizes",))

    small = sum(each.numel() for each in borrowed.parameters) < SMALL
    reading, long, when_long = on_long_input(borrowed, reading, masks, any_length, small or causal)
    lengths = range(1 + any(each.cause is ONE_POSITION for each in so_far), long.sizes.length + 1)
    conditions = [each for each in _conditions(borrowed, reading, any_length) if each.sizes.length in lengths]

    layers = stress_layers(borrowed, reading, masks, conditions)
    findings = [*layers.findings] or when_long  # the long call is also one of a single row, under no_grad
    if not findings:
        for encoding in reading.encodings.values():
            findings += stress_positions(borrowed, encoding, [*conditions, long])

    causal = causal or (not reading.is_whole and looks_causal(borrowed, reading))
    if not any(each.severity == "fault" for each in findings):
        conditions += [long] if small or not reading.is_whole else []
        findings += stress_whole(borrowed, reading, conditions, causal)
    return Stressed(reading, tuple(findings), long.sizes.length, causal, layers.not_exercised)


def _conditions(borrowed: Borrowed, reading: Reading, any_length: bool) -> list[Condition]:
    convention, sizes = reading.convention, reading.convention.sizes
    any_batch = convention.layout != UNBATCHED and runs_at(borrowed, convention, replace(sizes, batch=sizes.batch + 1))
    features = next((part.inside.features for part in reading.attentions if part.inside), None)
    heads, head_width = (features.heads, features.layout.q.width) if features else (1, 1)
    return [*modes(sizes), *odd_sizes(sizes, heads, head_width, any_batch, any_length)]

"""The measures of a watched run, as the points of small plots."""

from collections.abc import Iterator, Sequence

from .data import Data

WIDTH, HEIGHT = 100, 40


def curves(steps: Sequence[Data]) -> Iterator[Data]:
    """Each from zero to its largest value."""
    for name in steps[0] if steps else ():
        values = {number: step[name] for number, step in enumerate(steps) if step[name] is not None}
        low, high = min([0, *values.values()]), max([0, *values.values()])
        across, down = WIDTH / max(len(steps) - 1, 1), HEIGHT / (high - low or 1)
        points = " ".join(f"{number * across:.1f},{(high - value) * down:.1f}" for number, value in values.items())
        yield {"name": name, "points": points, "low": low, "high": high}

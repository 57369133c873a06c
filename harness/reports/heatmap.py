"""Heat maps as PNG data addresses, one pixel for each number, so that a page needs no script and no other file."""

import base64
import struct
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .data import Data

BLUE, WHITE, RED, BLACK = (33, 102, 172), (247, 247, 247), (178, 24, 43), (0, 0, 0)


@dataclass(frozen=True)
class HeatMap:
    title: str
    shape: tuple[int, ...]
    limit: float  # the value drawn in full red
    source: str


def heat_maps(picture: Data) -> list[HeatMap]:
    """Expected and actual share one scale. The difference has its own, or a small one would not show."""
    expected, actual = (np.array(picture[key], dtype=float, ndmin=2) for key in ("expected", "actual"))
    shared = max(_largest(expected), _largest(actual))
    maps = [("Expected", expected, shared), ("Actual", actual, shared)]
    if expected.shape == actual.shape:
        with np.errstate(invalid="ignore"):
            maps.append(("Difference", actual - expected, _largest(actual - expected)))
    return [HeatMap(title, x.shape, limit, _png(x / (limit or 1))) for title, x, limit in maps if x.size]


def _largest(values: NDArray[np.float64]) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def _png(values: NDArray[np.float64]) -> str:
    colours = np.stack([np.interp(values, (-1, 0, 1), stops) for stops in zip(BLUE, WHITE, RED, strict=True)], -1)
    colours[~np.isfinite(values)] = BLACK
    rows = b"".join(b"\0" + row.tobytes() for row in colours.round().astype(np.uint8))
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    body = b"".join(struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()

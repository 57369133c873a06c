"""The shapes that an image, a spectrogram or the like may have, from what the module holds and states."""

import math
import re
from collections.abc import Iterator

from torch import Tensor, nn

from .hints import stated, submodules

CONVOLUTIONS = nn.Conv1d, nn.Conv2d
POOLS = nn.AvgPool1d, nn.AvgPool2d, nn.MaxPool1d, nn.MaxPool2d
STATES_SIZE = re.compile(r"im(g|age)|resolution|input_size|frames", re.I).search
MOST_POSITIONS = 8192  # a longer table holds words
MOST_PIXELS = 600 * 600  # hundreds of passes over a larger image would take many minutes
LIMIT = 24  # shapes


def likely_shapes(module: nn.Module) -> list[tuple[int, ...]]:
    """Of one row of a batch, the likeliest first."""
    convolutions = [each for each in submodules(module) if isinstance(each, CONVOLUTIONS)]
    shapes = _for_convolutions(module, convolutions) if convolutions else _for_flattened_patches(module)
    return [each for each in dict.fromkeys(shapes) if math.prod(each[1:]) <= MOST_PIXELS][:LIMIT]


def takes_a_waveform(module: nn.Module) -> bool:
    """Its first matrices are a convolution of one channel along one axis."""
    first = next((each for each in submodules(module) if isinstance(each, (*CONVOLUTIONS, nn.Linear))), None)
    return isinstance(first, nn.Conv1d) and first.in_channels == 1


def _for_convolutions(module: nn.Module, convolutions: list[nn.Conv1d | nn.Conv2d]) -> Iterator[tuple[int, ...]]:
    first, axes = convolutions[0], len(convolutions[0].stride)
    pools = [each.stride for each in submodules(module) if isinstance(each, POOLS)]
    is_waveform = takes_a_waveform(module)
    reduction = math.prod(each.stride[0] for each in convolutions)
    for stride in first.stride[0], reduction, reduction * math.prod(each for each in pools if isinstance(each, int)):
        counts = _grids(module) if axes == 2 else _table_lengths(module)
        for side in *_stated_sides(module), *(count * stride for count in (*counts, 4 if axes == 2 else 17)):
            yield from [(side,)] if is_waveform else []
            yield first.in_channels, *[side] * axes


def _for_flattened_patches(module: nn.Module) -> Iterator[tuple[int, ...]]:
    first = next((each for each in submodules(module) if type(each) is nn.Linear), None)
    for channels in (3, 1) if first else ():
        patch = math.isqrt(first.in_features // channels) if first else 0
        if first and patch > 1 and channels * patch**2 == first.in_features:
            sides = *_stated_sides(module), *(grid * patch for grid in _grids(module))
            yield from ((channels, side, side) for side in sides)


def _stated_sides(module: nn.Module) -> list[int]:
    pairs = (item for each in submodules(module) for item in vars(each).items() if isinstance(item[1], tuple | list))
    sizes = [*stated(module), *((name, pair[0]) for name, pair in pairs if pair and type(pair[0]) is int)]
    return [value for name, value in sizes if STATES_SIZE(name) and 3 < value <= 4096]


def _table_lengths(module: nn.Module) -> list[int]:
    """Of the tensors that may be a table of positions."""
    tables = [
        [size for size in tensor.shape if size > 1]
        for each in submodules(module)
        for name, tensor in (
            *each.named_parameters(recurse=False),
            *each.named_buffers(recurse=False),
            *vars(each).items(),
        )
        if isinstance(tensor, Tensor) and (name != "weight" or isinstance(each, nn.Embedding))
    ]
    return [sizes[0] for sizes in tables if len(sizes) == 2 and sizes[0] <= MOST_POSITIONS]


def _grids(module: nn.Module) -> list[int]:
    """Patches along one side, where a table has a row for each and for up to two further tokens."""
    counts = (length - extra for length in _table_lengths(module) for extra in range(3))
    return [math.isqrt(count) for count in counts if count > 3 and math.isqrt(count) ** 2 == count]

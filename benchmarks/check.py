"""check() at width 512, in multiples of the time that torch takes to import, and how it grows with depth."""

from collections.abc import Iterator

from common.measure import Figure, import_seconds, peak_resident_bytes, report, seconds
from torch import nn

from transformer_spec import check, impl


def cost(module: nn.Module) -> float:
    return seconds(lambda: check(module).assert_conforms())


def figures() -> Iterator[Figure]:
    cost(nn.MultiheadAttention(8, 2))  # imports the clauses
    unit = import_seconds()
    yield Figure("decoder layer: imports", cost(nn.TransformerDecoderLayer(512, 8)) / unit, "at most", 0.8)
    yield Figure("6 + 6 model: imports", cost(impl.Translator(1000, 1000, 512, 8, 6, 2048)) / unit, "at most", 6)
    yield Figure("6 + 6 model: peak memory of the process, GB", peak_resident_bytes() / 1e9, "at most", 1)
    layer = nn.TransformerEncoderLayer(96, 4, 160, batch_first=True)
    shallow, deep = (cost(nn.TransformerEncoder(layer, depth)) for depth in (4, 40))
    yield Figure("time for 40 layers over that for 4", deep / shallow, "at most", 2.5)


if __name__ == "__main__":
    report(figures())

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
    yield Figure("decoder layer: imports", cost(nn.TransformerDecoderLayer(512, 8)) / unit, "at most", 0.5)
    shallow, deep = (cost(impl.Translator(1000, 1000, 512, 8, depth, 2048)) for depth in (2, 6))
    yield Figure("6 + 6 model: imports", deep / unit, "at most", 4)
    yield Figure("6 + 6 model: peak memory of the process, GB", peak_resident_bytes() / 1e9, "at most", 1)
    yield Figure("time per layer, 6 + 6 against 2 + 2", deep / shallow / 3, "at most", 1.05)


if __name__ == "__main__":
    report(figures())

"""check() on torch.nn's modules at width 512: its share of each budget, and how it grows with depth."""

from collections.abc import Iterator

from common.measure import Figure, peak_resident_bytes, report, seconds
from torch import nn

from transformer_spec import check, impl


def cost(module: nn.Module) -> float:
    return seconds(lambda: check(module).assert_conforms())


def figures() -> Iterator[Figure]:
    cost(nn.MultiheadAttention(8, 2))  # imports the clauses
    yield Figure("attention: time / 2 s", cost(nn.MultiheadAttention(512, 8)) / 2, "at most", 1)
    yield Figure("encoder layer: time / 5 s", cost(nn.TransformerEncoderLayer(512, 8)) / 5, "at most", 1)
    yield Figure("decoder layer: time / 5 s", cost(nn.TransformerDecoderLayer(512, 8)) / 5, "at most", 1)
    shallow, deep = (cost(impl.Translator(1000, 1000, 512, 8, depth, 2048)) for depth in (2, 6))
    yield Figure("6 + 6 model: time / 30 s", deep / 30, "at most", 1)
    peak = peak_resident_bytes()
    yield Figure("6 + 6 model: peak memory of the process / 3 GB", peak / 3e9, "at most", 1)
    yield Figure("time per layer, 6 + 6 against 2 + 2", deep / shallow / 3, "at most", 1.05)


if __name__ == "__main__":
    report(figures())

"""Ten times the corpus: the time of a training step, and the time and memory of loading."""

import random
import tempfile
import tracemalloc
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

from common.measure import Figure, Work, report, time_ratio

from transformer_spec.impl.demo import trainer
from transformer_spec.impl.demo.corpus import read_pairs
from transformer_spec.impl.demo.examples import Examples, prepare
from transformer_spec.impl.demo.run import Recipe, Run

PAIRS, WORDS = 28_000, 20_000
NOISE = 1.05  # as much as the layers are allowed against torch.nn


def write_corpus(path: Path, pairs: int) -> None:
    """Distinct sentences with Zipf's word frequencies, so that more text brings more words, as in a real corpus."""
    rng = random.Random(0)
    zipf = list(accumulate(1 / rank for rank in range(1, WORDS + 1)))
    with path.open("w", encoding="utf-8") as file:
        for _ in range(pairs):
            words = rng.choices(range(WORDS), cum_weights=zipf, k=rng.randint(4, 14))
            print(" ".join(f"w{word}" for word in words), "".join(chr(0x4E00 + w) for w in words), sep="\t", file=file)


def load(path: Path) -> tuple[Run, Examples]:
    examples = prepare(read_pairs(path), Recipe.max_length)
    return trainer.start(Recipe(), examples), examples


def peak_python_bytes(work: Work) -> int:
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def five_steps(path: Path) -> Work:
    run, examples = load(path)
    steps = trainer.train(run, examples.training)
    return lambda: list(islice(steps, 5))


def figures() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large.tsv"), Path(folder, "small.tsv")
        write_corpus(large, 10 * PAIRS)
        write_corpus(small, PAIRS)
        ratio = time_ratio(five_steps(large), five_steps(small), 21)
        yield Figure("ten times the corpus: time per step", ratio, "at most", NOISE)
        loads = partial(load, large), partial(load, small)
        yield Figure("ten times the corpus: loading time", time_ratio(*loads, 3), "at most", 10 * NOISE)
        ratio = peak_python_bytes(loads[0]) / peak_python_bytes(loads[1])
        yield Figure("ten times the corpus: peak memory of loading", ratio, "at most", 10 * NOISE)


if __name__ == "__main__":
    report(figures())

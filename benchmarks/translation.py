"""The default training on a real corpus, and nn.Transformer from the same first weights, batches and recipe.

The environment variable CORPUS names a folder with train.tsv and test.tsv; docs/benchmarks.md says where to get them.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from common.measure import Figure, report
from common.reference import TorchTranslator

from transformer_spec.impl.demo import trainer
from transformer_spec.impl.demo.corpus import read_pairs
from transformer_spec.impl.demo.examples import prepare
from transformer_spec.impl.demo.progress import finish_run
from transformer_spec.impl.demo.run import Recipe
from transformer_spec.impl.demo.scores import Scores, score
from transformer_spec.impl.demo.translating import translate_all

RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def train_and_score(corpus: Path, with_torch: bool) -> tuple[Scores, float, float]:
    """What `transformer-demo train --test` does. Also the CPU minutes and peak gigabytes of the whole process."""
    examples = prepare(read_pairs(corpus / "train.tsv"), Recipe.max_length)
    run = trainer.start(Recipe(), examples)
    if with_torch:
        run.model = TorchTranslator(run.model)
    with tempfile.TemporaryDirectory() as folder:
        finish_run(run, Path(folder), examples)
    _, sources, references = zip(*read_pairs(corpus / "test.tsv"), strict=True)
    scores = score([translation.text for translation in translate_all(run, sources)], references)
    return scores, time.process_time() / 60, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT / 1e9


def in_own_process(corpus: Path, with_torch: bool) -> tuple[Scores, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(train_and_score, corpus, with_torch).result()


def figures(corpus: Path) -> Iterator[Figure]:
    scores, minutes, gigabytes = in_own_process(corpus, with_torch=False)
    yield Figure("translator: BLEU", scores.bleu, "at least", 28)
    yield Figure("translator: chrF", scores.chrf)
    yield Figure("translator: minutes", minutes, "at most", 15)
    yield Figure("translator: peak gigabytes", gigabytes, "at most", 2)
    scores, minutes, gigabytes = in_own_process(corpus, with_torch=True)
    yield Figure("nn.Transformer: BLEU", scores.bleu)
    yield Figure("nn.Transformer: chrF", scores.chrf)
    yield Figure("nn.Transformer: minutes", minutes)
    yield Figure("nn.Transformer: peak gigabytes", gigabytes)


if __name__ == "__main__":
    if "CORPUS" not in os.environ:
        print("NOT RUN: set CORPUS to a folder with train.tsv and test.tsv (see docs/benchmarks.md)")
    else:
        report(figures(Path(os.environ["CORPUS"])))

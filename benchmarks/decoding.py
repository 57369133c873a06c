"""Greedy decoding with the key-value cache, against nn.Transformer's decoder re-running the prefix."""

import time
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from common.measure import Figure, Work, report, time_ratio
from common.reference import TorchTranslator
from torch import nn
from torch.overrides import TorchFunctionMode

from transformer_spec.impl import Translator, greedy_decode
from transformer_spec.impl.dictionary import EOS

TOKENS, SOURCE_LENGTH, VOCABULARY = 64, 32, 4000


def seconds_in(part: nn.Module, work: Work, runs: int) -> float:
    """The mean time that a run of `work` spends in `part`."""
    starts, ends = [], []
    with (
        part.register_forward_pre_hook(lambda *_: starts.append(time.process_time())),
        part.register_forward_hook(lambda *_: ends.append(time.process_time())),
    ):
        for _ in range(runs):
            work()
    return (sum(ends) - sum(starts)) / runs


def bare_products(work: Work) -> Work:
    """The linear maps and attentions that `work` performs, on the same tensors, with nothing between them."""
    calls = []

    class Record(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function in (F.linear, F.scaled_dot_product_attention):
                calls.append(partial(function, *args, **(kwargs or {})))
            return function(*args, **(kwargs or {}))

    with Record():
        work()

    @torch.inference_mode()
    def replay() -> None:
        for call in calls:
            call()

    return replay


def figures() -> Iterator[Figure]:
    torch.manual_seed(0)
    ours = Translator(VOCABULARY, VOCABULARY, 256, 4, 3, 1024).eval()
    ours.tgt_word_emb.weight.data[EOS] = 0  # never the best word, so that every row runs to the end
    theirs = TorchTranslator(ours).eval()
    for batch, target, pairs in (1, 3, 15), (16, 8, 5):
        src, tgt = (torch.randint(3, VOCABULARY, (batch, length)) for length in (SOURCE_LENGTH, TOKENS))
        torch.testing.assert_close(ours(src, tgt), theirs(src, tgt), atol=1e-4, rtol=0)
        cached, rerun = (partial(greedy_decode, model, src, 1 + TOKENS) for model in (ours, theirs))
        words = cached()
        assert words.size(1) == 1 + TOKENS and words.equal(rerun())
        yield Figure(f"decoding at batch {batch}: times faster", time_ratio(rerun, cached, pairs), "at least", target)
        in_decoder = seconds_in(theirs.core.decoder, rerun, pairs) / seconds_in(ours.decoder, cached, pairs)
        yield Figure("  without the encoder and the head, which both share", in_decoder)
        floor = bare_products(cached)
        yield Figure("  if it took only the time of its bare matrix products", time_ratio(rerun, floor, pairs))
        yield Figure("  its time over that floor", time_ratio(cached, floor, pairs))


if __name__ == "__main__":
    report(figures())

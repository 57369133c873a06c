"""Translate text with a trained run."""

from collections.abc import Sequence
from typing import NamedTuple

from ..decoding import greedy_decode
from ..dictionary import EOS, PAD
from .examples import to_ids
from .run import Run
from .text import join, source_tokens

BATCH_SIZE = 64


class Translation(NamedTuple):
    text: str
    warnings: list[str]


def translate_all(run: Run, sentences: Sequence[str]) -> list[Translation]:
    """One translation for each sentence, in order. That of an empty or over-long sentence is empty."""
    limit, device = run.recipe.max_length, next(run.model.parameters()).device
    sources = [source_tokens(sentence) for sentence in sentences]
    results = [
        Translation("", [f"not translated: {len(tokens)} tokens, over the limit of {limit}"] * (len(tokens) > limit))
        for tokens in sources
    ]
    todo = sorted((i for i, tokens in enumerate(sources) if 0 < len(tokens) <= limit), key=lambda i: len(sources[i]))
    for first in range(0, len(todo), BATCH_SIZE):
        batch = todo[first : first + BATCH_SIZE]
        src = to_ids((sources[i] for i in batch), run.src_dict, device)
        for i, ids in zip(batch, greedy_decode(run.model, src, limit + 2).tolist(), strict=True):
            warnings = []
            if unknown := [token for token in dict.fromkeys(sources[i]) if token not in run.src_dict.w2i]:
                warnings.append(f"unknown to the model: {', '.join(map(repr, unknown))}")
            if EOS not in ids:
                warnings.append(f"translation cut at {limit} tokens")
            tokens = [run.tgt_dict.i2w[word] for word in ids[1 : limit + 1] if word not in (EOS, PAD)]
            results[i] = Translation(join(tokens), warnings)
    return results

"""From sentence pairs to batches of ids."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..dictionary import BOS, EOS, PAD, Dictionary
from .corpus import Pair
from .errors import InputError
from .text import source_tokens, target_tokens

MAX_VALIDATION_SOURCES = 500


class Example(NamedTuple):
    source: list[str]
    target: list[str]

    @property
    def length(self) -> int:
        return max(len(self.source), len(self.target))


@dataclass(frozen=True)
class Examples:
    training: list[Example]
    validation: list[Example]
    too_long: list[int]  # the lines of the pairs that are in neither
    digest: str


def prepare(pairs: Iterable[Pair], max_length: int) -> Examples:
    """Tokenise, and hold out one source sentence in twenty with all its translations, the same for every seed."""
    kept, too_long, digest = [], [], hashlib.sha256()
    for line, source, target in pairs:
        digest.update(f"{source}\t{target}\n".encode())
        example = Example(source_tokens(source), target_tokens(target))
        if example.length > max_length:
            too_long.append(line)
        else:
            kept.append(example)
    if not kept:
        raise InputError(f"every pair is longer than {max_length} tokens; raise --max-length")
    sources = list(dict.fromkeys(tuple(example.source) for example in kept))
    held_out = set(random.Random(0).sample(sources, min(len(sources) // 20, MAX_VALIDATION_SOURCES)))
    training = [example for example in kept if tuple(example.source) not in held_out]
    validation = [example for example in kept if tuple(example.source) in held_out]
    return Examples(training, validation, too_long, digest.hexdigest())


def batches(examples: Iterable[Example], batch_tokens: int) -> Iterator[list[Example]]:
    """Sentences of like length go together, so that little of a batch is padding."""
    batch: list[Example] = []
    for example in sorted(examples, key=lambda example: example.length):
        if batch and (len(batch) + 1) * (example.length + 1) > batch_tokens:
            yield batch
            batch = []
        batch.append(example)
    yield batch


def endless_batches(examples: Sequence[Example], batch_tokens: int, seed: int) -> Iterator[list[Example]]:
    """Epoch after epoch, each shuffled anew."""
    rng = random.Random(seed)
    while True:
        epoch = list(batches(rng.sample(examples, len(examples)), batch_tokens))
        yield from rng.sample(epoch, len(epoch))


def to_ids(sentences: Iterable[list[str]], dictionary: Dictionary, device: torch.device) -> Tensor:
    """[batch, length]: each sentence between its markers, padded on the right."""
    rows = [[BOS, *dictionary.ids(tokens), EOS] for tokens in sentences]
    length = max(map(len, rows))
    return torch.tensor([row + [PAD] * (length - len(row)) for row in rows], device=device)

"""Training examples (tutorial §2.3). Each holds the whole source, one prefix of the target, and the next word:

<bos> i am iron man <eos>    <bos>        ->  我
<bos> i am iron man <eos>    <bos> 我     ->  是
"""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from .checks import check_positive
from .dictionary import Dictionary, transform_words_to_tensor
from .masks import get_padding_mask


class Dataset:
    def __init__(
        self,
        src_dict: Dictionary,
        tgt_dict: Dictionary,
        corpus: Sequence[Sequence[Sequence[str]]],
        src_sequence_size: int = 8,
        tgt_sequence_size: int = 8,
    ) -> None:
        self.src_dict, self.tgt_dict = src_dict, tgt_dict
        self.src_sequence_size, self.tgt_sequence_size = src_sequence_size, tgt_sequence_size
        self.examples = [(src, tgt[:n], tgt[n]) for src, tgt in corpus for n in range(1, len(tgt))]
        if not self.examples:
            raise ValueError("corpus has no examples, expected a pair whose target has at least 2 tokens")
        self.served = 0

    def __len__(self) -> int:
        return len(self.examples)

    def get_batch(
        self, batch_size: int = 2, padding_str: str = "<pad>", need_padding_mask: bool = False
    ) -> tuple[
        Int[Tensor, "batch src"],
        Int[Tensor, "batch tgt"],
        Int[Tensor, " batch"],
        Bool[Tensor, "batch src"] | None,
        Bool[Tensor, "batch tgt"] | None,
    ]:
        """The next examples, starting over after the last: src, tgt_in, tgt_out and the two padding masks."""
        check_positive(batch_size=batch_size)
        batch = [self.examples[(self.served + row) % len(self)] for row in range(batch_size)]
        self.served += batch_size
        sources, prefixes, labels = zip(*batch, strict=False)
        src = _rows(sources, self.src_dict, self.src_sequence_size, padding_str)
        tgt_in = _rows(prefixes, self.tgt_dict, self.tgt_sequence_size, padding_str)
        tgt_out = torch.tensor(self.tgt_dict.ids(labels))
        if not need_padding_mask:
            return src, tgt_in, tgt_out, None, None
        src_padding_mask = get_padding_mask(src, *self.src_dict.ids([padding_str]))
        tgt_padding_mask = get_padding_mask(tgt_in, *self.tgt_dict.ids([padding_str]))
        return src, tgt_in, tgt_out, src_padding_mask, tgt_padding_mask


def _rows(sentences: Sequence[Sequence[str]], dictionary: Dictionary, size: int, padding_str: str) -> Tensor:
    return torch.cat([transform_words_to_tensor(words, dictionary, size, padding_str) for words in sentences])

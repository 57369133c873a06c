"""Words to ids and back (tutorial §2.1)."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Int
from torch import Tensor

MARKERS = ("<bos>", "<eos>", "<pad>")
BOS, EOS, PAD = range(3)


class Dictionary:
    """`w2i` maps a word to its id and `i2w` maps it back. If it has `<unk>`, that stands for every unknown word."""

    def __init__(self, w2i: Mapping[str, int]) -> None:
        self.w2i = dict(w2i)
        self.i2w = {i: word for word, i in w2i.items()}
        if missing := set(range(len(w2i))) - set(self.i2w):
            raise ValueError(f"w2i has no word with id {min(missing)}, expected each id below {len(w2i)} once")
        if (first := tuple(self.i2w.get(i) for i in (BOS, EOS, PAD))) != MARKERS:
            raise ValueError(f"w2i starts with {first}, expected {MARKERS}")

    def __len__(self) -> int:
        return len(self.w2i)

    def ids(self, words: Sequence[str]) -> list[int]:
        unknown = [word for word in words if word not in self.w2i]
        if unknown and "<unk>" not in self.w2i:
            raise ValueError(f"words has {unknown}, expected only the {len(self)} words of the dictionary")
        return [self.w2i[word if word in self.w2i else "<unk>"] for word in words]


def transform_words_to_tensor(
    words: Sequence[str], dictionary: Dictionary, sequence_size: int = 8, padding_str: str = "<pad>"
) -> Int[Tensor, "1 sequence_size"]:
    """One sentence as a batch of one, padded on the right."""
    if len(words) > sequence_size:
        raise ValueError(f"words has {len(words)} tokens, expected at most sequence_size={sequence_size}")
    return torch.tensor([dictionary.ids([*words, *[padding_str] * (sequence_size - len(words))])])

"""Greedy decoding (tutorial §2.4): append the likeliest next word, and ask again."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .checks import check_shape
from .dictionary import BOS, PAD, Dictionary, transform_words_to_tensor
from .masks import Masking, masks_for
from .transformer import Transformer


def infer_with_transformer(
    model: Transformer,
    src: Int[Tensor, "1 src"],
    tgt_dict: Dictionary,
    max_length: int = 8,
    *,
    masking: Masking = "none",
) -> list[str]:
    """The translation from <bos> to <eos>, or its first `max_length` tokens. `masking` must be that of training."""
    check_shape("src", src, batch=1, src=None)
    longest = model.tgt_sequence_size + 1  # the last word is never fed back
    if not 1 <= max_length <= longest:
        raise ValueError(f"max_length is {max_length}, expected 1 to {longest} (the model's tgt_sequence_size + 1)")
    words = ["<bos>"]
    with evaluating(model):
        while len(words) < max_length and words[-1] != "<eos>":
            tgt_in = transform_words_to_tensor(words, tgt_dict, model.tgt_sequence_size).to(src.device)
            logits = model(src, tgt_in, **masks_for(masking, src, tgt_in))
            words.append(tgt_dict.i2w[int(likeliest(logits))])
    return words


def translate(
    model: Transformer, words: Sequence[str], src_dict: Dictionary, tgt_dict: Dictionary, *, masking: Masking = "none"
) -> None:
    """Print a sentence of up to 8 tokens, markers included, and its translation."""
    src = transform_words_to_tensor(words, src_dict).to(next(model.parameters()).device)
    translation = infer_with_transformer(model, src, tgt_dict, model.tgt_sequence_size, masking=masking)
    text = f"Input sentence: {list(words)}\nAfter translate: {translation}"
    encoding = sys.stdout.encoding or "utf-8"  # a Western console under Windows has no Chinese
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def likeliest(logits: Float[Tensor, "batch vocab"]) -> Int[Tensor, " batch"]:
    """Each row's best next word. <bos> and <pad> never follow a word, whatever their score."""
    logits = logits.clone()
    logits[:, BOS] = logits[:, PAD] = -torch.inf
    return logits.argmax(dim=-1)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout and no gradients inside; afterwards every submodule is back in the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training

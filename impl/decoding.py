"""Greedy decoding of a whole batch, one new position per step."""

import torch
from jaxtyping import Int
from torch import Tensor

from .cache import Cache
from .checks import check_positive
from .dictionary import BOS, EOS, PAD
from .inference import evaluating, likeliest
from .translator import Translator


def greedy_decode(model: Translator, src: Int[Tensor, "batch src"], max_length: int) -> Int[Tensor, "batch tgt"]:
    """Each row runs from <bos> to its own <eos> and is then padded, or is cut at `max_length` tokens."""
    check_positive(max_length=max_length)
    with evaluating(model), torch.inference_mode():
        memory, cache = model.encode(src), Cache()
        tgt = src.new_full((src.size(0), 1), BOS)
        finished = src.new_zeros(src.size(0), dtype=torch.bool)
        while tgt.size(1) < max_length and not finished.all():
            logits = model.decode(src, tgt, memory, cache)[:, -1]  # [batch, vocab]
            words = likeliest(logits).masked_fill(finished, PAD)
            finished = finished | (words == EOS)
            tgt = torch.cat([tgt, words[:, None]], dim=1)
    return tgt.clone()  # autograd would refuse a tensor made in inference mode

"""Other ways to choose the next token, as they are defined. Each step makes a full pass, so they are slow."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..checks import check_positive
from .model import Decoder


@torch.no_grad()
def sample(
    model: Decoder,
    ids: Int[Tensor, "batch length"],
    max_new_tokens: int,
    context_size: int,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    min_p: float = 0.0,
) -> Int[Tensor, "batch longer"]:
    """The prompts and their continuations. The model sees the newest `context_size` tokens."""
    check_positive(context_size=context_size, top_k=1 if top_k is None else top_k)
    if not (0 < top_p <= 1 <= repetition_penalty):
        raise ValueError(f"top_p is {top_p} and the penalty {repetition_penalty}, expected 0 < top_p <= 1 <= penalty")
    for _ in range(max_new_tokens):
        logits = penalise(model(ids[:, -context_size:]).logits[:, -1], ids, repetition_penalty)
        ids = torch.cat([ids, draw(logits, top_k or logits.size(1), top_p, min_p)], dim=1)
    return ids


def penalise(
    logits: Float[Tensor, "batch vocab_size"], ids: Int[Tensor, "batch length"], penalty: float
) -> Float[Tensor, "batch vocab_size"]:
    """Lower the logits of the tokens that have occurred, whatever their sign."""
    seen = logits.gather(1, ids)
    return logits.scatter(1, ids, torch.minimum(seen / penalty, seen * penalty))


def draw(
    logits: Float[Tensor, "batch vocab_size"], top_k: int, top_p: float, min_p: float = 0.0
) -> Int[Tensor, "batch 1"]:
    """From the k likeliest tokens, and among those from the fewest whose probability reaches p.

    `min_p` drops those whose probability is below that share of the largest.
    """
    best, order = logits.topk(min(top_k, logits.size(1)))
    shares = best.softmax(dim=-1)
    before = shares.cumsum(dim=-1) - shares
    kept = (before < top_p) & (shares >= min_p * shares[:, :1])
    return order.gather(1, torch.multinomial(shares * kept, 1))


@torch.no_grad()
def beam_search(
    model: Decoder, prompt: Int[Tensor, " length"], max_new_tokens: int, num_beams: int = 4
) -> Int[Tensor, " longer"]:
    """Keep the `num_beams` likeliest continuations at each step, and return the best."""
    check_positive(num_beams=num_beams)
    beams, scores = prompt[None], prompt.new_zeros(1)
    for _ in range(max_new_tokens):
        totals = scores[:, None] + model(beams).logits[:, -1].log_softmax(dim=-1)  # [beam, vocab_size]
        scores, best = totals.flatten().topk(min(num_beams, totals.numel()))
        parents, words = torch.unravel_index(best, totals.shape)
        beams = torch.cat([beams[parents], words[:, None]], dim=1)
    return beams[0]

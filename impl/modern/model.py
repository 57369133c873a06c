"""The decoder, in the order of its data: embedding, layers, a last norm and the head."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor, nn

from ..cache import Cache
from ..checks import check_positive, check_shape
from .attention import Attention
from .config import Config

IGNORED = -100  # a label that the loss leaves out


class RMSNorm(nn.Module):
    """weight * x / sqrt(mean(x^2) + eps)"""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.width))

    def forward(self, x: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        precise = x.to(torch.promote_types(x.dtype, torch.float32))  # 256 squared is infinite in float16
        normed = precise * torch.rsqrt(precise.square().mean(dim=-1, keepdim=True) + self.eps)
        return self.weight * normed.to(x.dtype)


class SwiGLU(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate = nn.Linear(config.width, config.hidden, bias=False)
        self.up = nn.Linear(config.width, config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, config.width, bias=False)

    def forward(self, x: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        output: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return output


class Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config)
        self.attention = Attention(config)
        self.feed_forward_norm = RMSNorm(config)
        self.feed_forward = SwiGLU(config)

    def forward(self, x: Tensor, key_padding_mask: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        x = x + self.attention(self.attention_norm(x), key_padding_mask, cache)
        output: Tensor = x + self.feed_forward(self.feed_forward_norm(x))
        return output


class Output(NamedTuple):
    logits: Tensor  # [batch, length, vocab_size]
    loss: Tensor | None  # only where labels were given


class Decoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.depth))
        self.norm = RMSNorm(config)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        if config.tied:
            self.embedding.weight = self.head.weight  # the head's smaller initial values suit both

    def forward(
        self,
        ids: Int[Tensor, "batch length"],
        key_padding_mask: Shaped[Tensor, "batch key"] | None = None,
        cache: Cache | None = None,
        labels: Int[Tensor, "batch length"] | None = None,
    ) -> Output:
        """With a cache, `ids` are the new tokens only, and the mask (True = padding) covers the old ones too.

        `labels` line up with `ids`: each position is scored on the label after it.
        """
        self.check_arguments(ids, key_padding_mask, cache, labels)
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, key_padding_mask, cache)
        logits = self.head(self.norm(x))
        if labels is None:
            return Output(logits, None)
        return Output(logits, F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], ignore_index=IGNORED))

    @torch.no_grad()
    def generate(
        self,
        ids: Int[Tensor, "batch length"],
        max_new_tokens: int,
        temperature: float = 0.0,
        eos_id: int | None = None,
        key_padding_mask: Shaped[Tensor, "batch length"] | None = None,
    ) -> Int[Tensor, "batch longer"]:
        """The prompts and their continuations, greedy at temperature 0. A row that has ended repeats `eos_id`."""
        self.check_arguments(ids, key_padding_mask)
        if not (max_new_tokens >= 0 and temperature >= 0):
            raise ValueError(f"max_new_tokens is {max_new_tokens} and temperature {temperature}, expected 0 or more")
        if key_padding_mask is not None and key_padding_mask[:, -1].any():
            raise ValueError("a prompt ends in padding, expected padding on the left")
        cache, new = Cache(), ids
        ended = ids.new_zeros(len(ids), 1, dtype=torch.bool)
        for _ in range(max_new_tokens):
            new = choose(self(new, key_padding_mask, cache).logits[:, -1], temperature)
            if eos_id is not None:
                new = new.masked_fill(ended, eos_id)
                ended = new == eos_id
            ids = torch.cat([ids, new], dim=1)
            if ended.all():
                break
            if key_padding_mask is not None:
                key_padding_mask = F.pad(key_padding_mask, (0, 1), value=False)
        return ids

    def check_arguments(
        self, ids: Tensor, key_padding_mask: Tensor | None, cache: Cache | None = None, labels: Tensor | None = None
    ) -> None:
        """Before any layer runs, so that a refused call leaves the cache as it was."""
        check_shape("ids", ids, batch=None, length=None)
        batch, length = ids.shape
        check_positive(length=length)
        if key_padding_mask is not None:
            if key_padding_mask.dtype != torch.bool:
                raise TypeError(f"key_padding_mask has dtype {key_padding_mask.dtype}, expected bool (True = padding)")
            cached = 0 if cache is None else cache.length(self.get_submodule("layers.0.attention"))
            check_shape("key_padding_mask", key_padding_mask, batch=batch, key=cached + length)
        if labels is not None:
            check_shape("labels", labels, batch=batch, length=length)
            if (labels[:, 1:] == IGNORED).all():
                raise ValueError("labels has nothing to score after its first position, so the loss would be NaN")


def choose(logits: Float[Tensor, "batch vocab_size"], temperature: float) -> Int[Tensor, "batch 1"]:
    if temperature == 0:
        return logits.argmax(dim=-1, keepdim=True)
    return torch.multinomial((logits / temperature).softmax(dim=-1), 1)

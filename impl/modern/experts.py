"""Routed experts, as in Mixtral. `Decoder` has none, but one of these can take the place of a layer's feed-forward."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from .config import Config
from .model import SwiGLU


class Mixture(nn.Module):
    """Each token gets a weighted mean of the `top` experts that the router rates best for it.

    For clarity every expert runs on every token, so this saves no time.
    """

    def __init__(self, config: Config, experts: int, top: int) -> None:
        super().__init__()
        if not 2 <= top <= experts:
            raise ValueError(f"top is {top}, expected 2 to experts={experts}; a lone share is 1 and teaches nothing")
        self.top = top
        self.router = nn.Linear(config.width, experts, bias=False)
        self.experts = nn.ModuleList(SwiGLU(config) for _ in range(experts))

    def shares(self, logits: Float[Tensor, "*batch experts"]) -> Float[Tensor, "*batch experts"]:
        best, chosen = logits.topk(self.top)
        return torch.zeros_like(logits).scatter(-1, chosen, best.softmax(dim=-1))

    def forward(self, x: Float[Tensor, "*batch width"]) -> Float[Tensor, "*batch width"]:
        outputs = torch.stack([expert(x) for expert in self.experts], dim=-1)
        return torch.einsum("...de,...e->...d", outputs, self.shares(self.router(x)))

"""See where a model looks."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from .attention import MultiheadAttention
from .inference import evaluating


def attention_maps(
    model: nn.Module, *inputs: Tensor, **masks: Tensor
) -> dict[str, Float[Tensor, "batch heads _query _key"]]:
    """The weights of every attention in `model(*inputs, **masks)`, in eval mode, by module name in running order."""
    maps = {}

    def record(name: str, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _, maps[name] = attention.forward(*args, **{**kwargs, "need_weights": True})

    with evaluating(model), ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, MultiheadAttention):
                hooks.enter_context(module.register_forward_pre_hook(partial(record, name), with_kwargs=True))
        model(*inputs, **masks)
    return maps

"""Make the run's own call again, with noise on the embeddings of some tokens."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..tracing.borrow import at_rest
from ..tracing.ops import mapped
from ..tracing.wrappers import uncompiled
from .passes import Call
from .record import Replay


def replay_of(call: Call, classes: int) -> Replay:
    """In eval mode and without gradients, so it needs less memory than a step. It gives the last logits."""

    def replay(number: int, where: Tensor | None) -> Tensor:
        lookups, logits = iter(range(10**6)), list[Tensor]()

        def after(module: nn.Module, args: tuple[Any, ...], result: Tensor) -> Tensor:
            if isinstance(module, nn.Linear) and module.out_features == classes:
                logits[:] = [result]
            is_lookup = isinstance(module, nn.Embedding) and args and args[0].ndim == 2
            if not is_lookup or next(lookups) != number or where is None:
                return result
            noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
            return result + noise * result.std() * 2 * where[..., None].to(result.device)

        args, kwargs = mapped((call.args, call.kwargs), Tensor, lambda each: each.detach().clone())
        with _undisturbed(call.module), torch.autocast(**call.autocast), contextlib.ExitStack() as hooks:
            for module in call.module.modules():
                if isinstance(module, nn.Linear | nn.Embedding):
                    hooks.enter_context(module.register_forward_hook(after))
            result = call.module(*args, **kwargs)
        if not logits and isinstance(result, Tensor) and result.shape[-1:] == (classes,):  # from a tied table
            return result
        return logits[0]

    return replay


@contextlib.contextmanager
def _undisturbed(module: nn.Module) -> Iterator[None]:
    buffers = {each: each.clone() for each in module.buffers()}
    try:
        with at_rest(module), torch.no_grad(), torch.random.fork_rng(), uncompiled(module):
            torch.manual_seed(0)
            yield
    finally:
        for buffer, value in buffers.items():
            buffer.data.copy_(value)

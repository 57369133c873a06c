"""A 512-wide layer on the fused path, against torch.nn's layer with the same weights."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from common.measure import Figure, peak_bytes, report, time_ratio
from common.reference import copy_weights
from torch import Tensor, nn

from transformer_spec import impl

WIDTH, HEADS, TOKENS = 512, 8, 1024  # tokens in a batch
LIMIT = 1.05


def training_step(layer: nn.Module, forward: Callable[[], Tensor]) -> None:
    layer.train()
    forward().square().mean().backward()
    layer.zero_grad()


def inference(layer: nn.Module, forward: Callable[[], Tensor]) -> Tensor:
    layer.eval()
    with torch.no_grad():
        return forward()


def figures() -> Iterator[Figure]:
    torch.manual_seed(0)
    for side, length in product(("Encoder", "Decoder"), (32, 512)):
        ours = getattr(impl, f"Transformer{side}Layer")(WIDTH, HEADS, fused=True)
        # Batch first, or torch would not take its fast path.
        theirs = getattr(nn, f"Transformer{side}Layer")(WIDTH, HEADS, batch_first=True)
        copy_weights(ours, theirs)
        inputs = [torch.randn(length, TOKENS // length, WIDTH) for _ in range(1 if side == "Encoder" else 2)]
        masks = {} if side == "Encoder" else {"tgt_mask": impl.get_upper_triangular(length)}
        hint = {} if side == "Encoder" else {"tgt_is_causal": True}
        our_call = ours, partial(ours, *inputs, **masks)
        their_call = theirs, partial(theirs, *(x.transpose(0, 1).contiguous() for x in inputs), **masks, **hint)
        torch.testing.assert_close(inference(*our_call), inference(*their_call).transpose(0, 1), atol=1e-4, rtol=0)
        for work, pairs in (training_step, 9), (inference, 21):
            first, second = partial(work, *our_call), partial(work, *their_call)
            name = f"{side.lower()} layer, length {length}, {work.__name__.replace('_', ' ')}"
            yield Figure(f"{name}: time", time_ratio(first, second, pairs), "at most", LIMIT)
            yield Figure(f"{name}: peak memory", peak_bytes(first) / peak_bytes(second), "at most", LIMIT)


if __name__ == "__main__":
    report(figures())

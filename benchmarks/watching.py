"""A watched training step over a plain one, in time and in the memory of tensors. The replays are left out."""

from collections.abc import Iterator
from functools import partial

import torch
from common.measure import Figure, peak_bytes, report, time_ratio

from transformer_spec.impl import modern
from transformer_spec.watching.observer import Observer

STEPS, WORDS = 6, 4000


def train(model: modern.Decoder, optimizer: torch.optim.Optimizer) -> None:
    for ids in torch.randint(WORDS, (STEPS, 2, 64)):
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def watched(model: modern.Decoder, optimizer: torch.optim.Optimizer) -> None:
    with (observer := Observer(STEPS)).installed():
        train(model, optimizer)
    assert len(observer.run.steps) == STEPS


def figures() -> Iterator[Figure]:
    for width, depth, pairs in (384, 4, 3), (768, 12, 1):
        sizes = {"heads": width // 64, "key_heads": width // 64, "head_width": 64, "hidden": 10 * width // 3}
        model = modern.Decoder(modern.Config(vocab_size=WORDS, width=width, depth=depth, **sizes))
        optimizer = torch.optim.AdamW(model.parameters())
        name = f"{sum(each.numel() for each in model.parameters()) / 1e6:.0f} million parameters"
        with_watch, without = partial(watched, model, optimizer), partial(train, model, optimizer)
        yield Figure(f"{name}: time", time_ratio(with_watch, without, pairs), "at most", 1.3)
        yield Figure(f"{name}: memory", peak_bytes(with_watch) / peak_bytes(without), "at most", 1.3)


if __name__ == "__main__":
    report(figures())

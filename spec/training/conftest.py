"""The run on which pytest shows the laws: the translator, trained by its own loss with all that the laws are about."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from transformer_spec import impl, watch
from transformer_spec.impl.dictionary import PAD
from transformer_spec.impl.inference import evaluating
from transformer_spec.spec.doubles import seeded

WORDS, STEPS, RANKS = 20, 6, 2


class Checkpointed(impl.Translator):
    def forward(self, src, tgt):
        return checkpoint(super().forward, src, tgt, use_reentrant=False)


class Packed(nn.Module):
    """One of the tutorial's layers as a language model, for rows that hold several documents."""

    def __init__(self):
        super().__init__()
        self.words, self.layer = nn.Embedding(WORDS, 8), impl.TransformerEncoderLayer(8, 1, 12)
        self.head = nn.Linear(8, WORDS)

    def forward(self, ids, positions):
        back = torch.arange(ids.size(1))[:, None] - torch.arange(ids.size(1))
        return self.head(self.layer(self.words(ids.T), (back < 0) | (back > positions[0, :, None])))


def batch(seed):
    """Sources and targets of unequal lengths."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(4, WORDS, (2, 4, 9), generator=generator)
    return ids.masked_fill(torch.arange(9) >= torch.randint(4, 10, (2, 4, 1), generator=generator), PAD)


def train(state, steps, rank=0):
    """Each rank takes the same two micro-batches in its own order, so their gradients need no exchange."""
    model, optimizer, scheduler = state
    for step in steps:
        window = [batch(2 * step + (number + rank) % 2) for number in range(2)]
        counts = [int((tgt[:, 1:] != PAD).sum()) for _, tgt in window]
        optimizer.zero_grad()
        for (src, tgt), count in zip(window, counts, strict=True):
            torch.manual_seed(int(src.sum()))
            (impl.translation_loss(model, src, tgt) * count / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if step == 2:
            with evaluating(model):
                impl.translation_loss(model, *batch(99))


def started():
    torch.manual_seed(0)
    model = Checkpointed(WORDS, WORDS, 8, 2, 1, 12)
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def watched(state, steps, rank=0):
    with watch(len(steps)) as run:
        train(state, steps, rank)
    return run.record


@pytest.fixture(scope="session")
def run():
    with seeded():
        ranks = [watched(started(), range(STEPS), rank) for rank in range(RANKS)]
        train(stopped := started(), range(1))
        resumed = started()
        for new, old in zip(resumed, stopped, strict=True):
            new.load_state_dict(copy.deepcopy(old.state_dict()))
        record = watched(resumed, range(1, STEPS))
    states = [[step.state for step in each.steps] for each in ranks]
    return replace(record, ranks=states, before_resuming=states[0])


@pytest.fixture
def packed_run():
    with seeded(), watch(1) as run:
        model, ids = Packed(), torch.randint(WORDS, (3, 11))
        logits = model(ids[:, :-1], torch.arange(10).expand(3, 10) % 6)
        nn.functional.cross_entropy(logits.permute(1, 2, 0), ids[:, 1:]).backward()
        torch.optim.SGD(model.parameters()).step()
    return run.record

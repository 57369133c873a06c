"""The training loop. A run that is stopped and resumed takes the same steps as one that never stopped."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from ..inference import evaluating
from ..translator import translation_loss
from .examples import Example, Examples, batches, endless_batches, to_ids
from .run import Recipe, Run, new_model
from .text import commonest


def start(recipe: Recipe, examples: Examples) -> Run:
    src_dict = commonest((example.source for example in examples.training), recipe.vocabulary)
    tgt_dict = commonest((example.target for example in examples.training), recipe.vocabulary)
    torch.manual_seed(recipe.seed)
    return Run(recipe, examples.digest, src_dict, tgt_dict, new_model(recipe, src_dict, tgt_dict))


def train(run: Run, examples: Sequence[Example]) -> Iterator[float]:
    """Take the run's remaining steps, yielding the loss of each. The run can be saved at any yield."""
    recipe, parameters = run.recipe, list(run.model.parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.98), weight_decay=recipe.weight_decay, fused=True)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": run.optimizer_state})
    run.model.train()
    for batch in islice(endless_batches(examples, recipe.batch_tokens, recipe.seed), run.step, recipe.steps):
        torch.manual_seed(recipe.seed * recipe.steps + run.step)  # so dropout needs no saved state
        optimizer.param_groups[0]["lr"] = learning_rate(recipe, run.step)
        loss = translation_loss(run.model, *_ids(run, batch), recipe.label_smoothing)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        run.step += 1
        run.optimizer_state = optimizer.state_dict()["state"] if run.step < recipe.steps else {}
        yield loss.item()


def learning_rate(recipe: Recipe, step: int) -> float:
    """A straight line up for the first tenth of the steps, then a straight line down to zero."""
    done = (step + 0.5) / recipe.steps
    return recipe.learning_rate * min(done / 0.1, (1 - done) / 0.9)


def validation_loss(run: Run, examples: Sequence[Example]) -> float:
    """Nats per target token, without label smoothing."""
    total, tokens = 0.0, 0
    with evaluating(run.model):
        for batch in batches(examples, run.recipe.batch_tokens):
            labels = sum(len(example.target) + 1 for example in batch)  # <eos> is a label too
            total += translation_loss(run.model, *_ids(run, batch)).item() * labels
            tokens += labels
    return total / tokens


def _ids(run: Run, batch: list[Example]) -> tuple[Tensor, Tensor]:
    device = next(run.model.parameters()).device
    src = to_ids((example.source for example in batch), run.src_dict, device)
    tgt = to_ids((example.target for example in batch), run.tgt_dict, device)
    return src, tgt

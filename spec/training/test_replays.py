"""The laws of behaviour on the run's own call, and the run beside its other ranks and its earlier self."""

import re
from dataclasses import replace
from functools import partial

import torch

from transformer_spec.calling.hints import BadHint, Hints
from transformer_spec.core.clause import Broken, NotRun, clause
from transformer_spec.judging.given import example_for, given_subject
from transformer_spec.spec import test_modes as modes
from transformer_spec.tracing.borrow import borrow
from transformer_spec.tracing.ops import leaves
from transformer_spec.watching import causes
from transformer_spec.watching.tokens import aligned, pad_id

from .replaying import laid_out, moves, next_tokens

law = partial(clause, source="the run's own call", met_in="translator.py:Translator.decode")
REPLAYED = "Observed by replaying the first batch with noise."
MOST_PARAMETERS = 20_000_000  # for a replay with gradients in float64, at 40 bytes each
ATTENDS = re.compile("attention|attn|transformer", re.IGNORECASE).search


def first_loss(run):
    if not (run.backwards and run.backwards[0].losses and run.backwards[0].losses[0].lookups):
        raise NotRun("it takes no cross-entropy of a model of tokens")
    return run.backwards[0].losses[0]


def predicting(run):
    found = aligned(loss := first_loss(run))
    if not found or found.shift != 1:
        raise NotRun("its targets are not its input's next tokens")
    return loss, found


@law("run.the-future-is-unseen", why="A sound model learns to copy when the script never passes its mask.")
def test_a_prediction_does_not_see_its_target(run):
    """With the script's own arguments, a counted prediction does not depend on later tokens."""
    loss, found = predicting(run)
    if moves(run, *next_tokens(found)):
        raise Broken(causes.READS_AHEAD.seen("", REPLAYED, [loss.place]))


@law("run.rows-are-apart", why="A batch that is given with its axes exchanged runs, and attends across sentences.")
def test_rows_of_the_batch_do_not_meet(run):
    """With the script's own arguments, the predictions for one row do not depend on another."""
    loss, found = predicting(run)
    first = (torch.arange(len(found.ids)) == 0)[:, None]
    if len(first) < 2:
        raise NotRun("its batch has one row")
    if moves(run, *laid_out(found, first.expand_as(found.ids), found.counted & ~first)):
        raise Broken(causes.ROWS_MIX.seen("", REPLAYED, [loss.place]))


@law("run.documents-stay-apart", why="The model learns to use a context that it will not have later.")
def test_packed_documents_do_not_meet(packed_run):
    """Where the script's call has positions that restart, no document depends on the one before it."""
    loss, found = predicting(packed_run)
    arguments = leaves(packed_run.own_call[1:]) if packed_run.own_call else ()
    for positions in (each.cpu() for each in arguments if each.shape == found.ids.shape):
        restarts = (positions[:, 1:] == 0) & (positions[:, :-1] > 0)
        counts = not positions[:, 0].any() and ((positions.diff() == 1) | (positions[:, 1:] == 0)).all()
        if counts and restarts.any() and positions.max() > 1 and not torch.equal(positions, found.ids):
            is_later = torch.nn.functional.pad(restarts, (1, 0)).cumsum(1) > 0
            if moves(packed_run, *laid_out(found, ~is_later, found.counted & is_later[:, : found.counted.shape[1]])):
                raise Broken(causes.DOCUMENTS_MIX.seen("", REPLAYED, [loss.place]))
            return
    raise NotRun("its call has no positions that restart")


@law("run.padding-is-unseen", why="The result then depends on what else is in the batch.")
def test_padding_changes_no_prediction(run):
    """With the script's own arguments, no counted prediction for a real token depends on padding."""
    loss, tried = first_loss(run), False
    found, later = aligned(loss), [each.losses[0].lookups for each in run.backwards if each.losses]
    attends = any(ATTENDS(type(each).__name__) for model in run.models for each in model.modules())
    for lookup in loss.lookups if attends else ():
        batches = [each[lookup.number].ids for each in later if len(each) > lookup.number]
        is_turned = found.is_turned if found else pad_id(batches) is None
        pad = pad_id([ids.T if is_turned else ids for ids in batches]) if lookup.words > 4 else None
        if pad is None or not (where := _fills(lookup.ids, pad, 0 if is_turned else 1)).any():
            continue
        watched, tried = loss.counted, True
        if found:
            real = found.counted & (found.ids != pad)[:, : found.counted.shape[1]]
            watched = laid_out(found, found.ids, real)[2]
        elif loss.targets.numel() == lookup.ids.numel():  # a label for each token
            if is_turned:
                raise NotRun("it is not known which label belongs to which token")
            watched = loss.counted & ~where.flatten()
        if moves(run, lookup, where, watched):
            evidence = f"Observed by replaying the first batch with noise on the token {pad}, which fills rows up."
            raise Broken(causes.PADDING_SEEN.seen("", evidence, [loss.place]))
    if not tried:
        raise NotRun("its first batch has no padding, or the model no attention")


def _fills(ids, pad, along):
    """Without the first of each stretch, which may be a start or end token of the same id."""
    is_pad = ids == pad
    return is_pad & (is_pad.cumsum(along) > 1) & (is_pad.flip(along).cumsum(along).flip(along) > 1)


@law("run.checkpoints-keep-the-gradients", why="The loss is right, and the layers learn from wrong gradients or none.")
def test_checkpointing_changes_no_gradient(run):
    """On the script's own call, every gradient is the same with activation checkpointing and without it."""
    if not (run.own_call and run.checkpoints):
        raise NotRun("it takes no checkpoint inside a single call of a module")
    module, *example = run.own_call
    if sum(each.numel() for each in module.parameters()) > MOST_PARAMETERS:
        raise NotRun(f"the model has over {MOST_PARAMETERS:,} parameters")
    with borrow(module) as borrowed:
        borrowed.randomise(0)
        try:
            subject = given_subject(borrowed, example_for(borrowed, Hints(example=tuple(example))), [])
        except BadHint as error:
            raise NotRun(str(error)) from error
        modes.test_checkpoints_give_the_gradients_of_plain_calls(subject, subject.case())


@law("run.ranks-agree", source="torch.nn.parallel", why="Each rank then trains a model of its own, or the same step.")
def test_ranks_share_their_weights_and_not_their_data(run):
    """Under DistributedDataParallel, all ranks hold equal weights at each step, and train on different batches."""
    if len(run.ranks) < 2:
        raise NotRun("it does not run as several copies under DistributedDataParallel")
    steps, place = list(zip(*run.ranks, strict=False)), run.steps[0].place
    if apart := [number for number, ranks in enumerate(steps, 1) if len({each.weights for each in ranks}) > 1]:
        raise Broken(causes.RANKS_DRIFT.seen("", f"Observed before step {apart[0]}.", [place]))
    if all(each.batches == ranks[0].batches and all(each.batches) for ranks in steps for each in ranks):
        raise Broken(causes.RANKS_REPEAT.seen("", f"Observed in {len(steps)} steps.", [place]))


@law("run.resumes-where-it-stopped", why="The loss jumps a little, and recovers.", met_in="demo/trainer.py:train")
def test_a_resumed_run_takes_the_steps_of_one_that_went_on(run):
    """After resuming, the weights, the optimizer's state, the rates and the batches are those of the unbroken run."""
    earlier, resumed, place = run.before_resuming, [step.state for step in run.steps], run.steps[0].place
    if not earlier:
        raise NotRun("it was not resumed")
    starts = [number for number, each in enumerate(earlier) if each.weights == resumed[0].weights]
    if not any(starts):
        why = "it began from the start" if starts else "its weights are those of no step that was watched"
        raise Broken(causes.UNFINISHED.seen(f"It was not seen to resume: {why}. Save a checkpoint within the steps"))
    start = max(starts, key=lambda number: earlier[number] == resumed[0])
    pairs = list(zip(earlier[start:], resumed, strict=False))
    lost = {
        "the optimizer's state": pairs[0][0].moments != pairs[0][1].moments,
        "the learning rate": any(abs(one.rate - other.rate) > 1e-6 * one.rate for one, other in pairs),
        "the place in the data": pairs[0][0].batches != resumed[0].batches == earlier[0].batches,
    }
    evidence = f"Observed: it began from the weights of step {start}."
    if names := [name for name, is_lost in lost.items() if is_lost]:
        raise Broken(causes.RESUME.seen(" or ".join(names), evidence, [place]))
    if pairs[0][0].batches != resumed[0].batches:  # other random batches do no harm
        raise Broken(replace(causes.RESUME.seen("the random batches", evidence, [place]), severity="note"))

"""What the run is trained on and towards: its batches, its labels and its loss."""

import math
from dataclasses import replace
from functools import partial

from torch import nn

from transformer_spec.core.clause import Broken, NotRun, clause
from transformer_spec.watching import causes
from transformer_spec.watching.passes import DROPOUTS
from transformer_spec.watching.tokens import aligned, pad_id, run_lengths

from .replaying import moves, next_tokens

law = partial(clause, source="the run's own batches", met_in="translator.py:translation_loss")


def first_losses(run):
    """Of each micro-batch. A further one may predict further ahead on purpose."""
    if not (losses := [each.losses[0] for each in run.backwards if each.losses]):
        raise NotRun("it calls neither `cross_entropy` nor `nll_loss`")
    return losses


def with_tokens(run):
    losses = first_losses(run)
    found = [(loss, each) for loss in losses if (each := aligned(loss))]
    if 2 * len(found) <= len(losses):
        raise NotRun("its targets are not its input's tokens")
    return found


@law("run.target-is-the-next-token", why="Copying gives an excellent loss, and a shift by two a plausible one.")
def test_the_target_at_a_position_is_the_next_input(run):
    """Where the targets are the input's own tokens, each is the one that follows its position."""
    found = with_tokens(run)
    (loss, first), shifts = found[0], {each.shift for _, each in found}
    evidence = f"Observed in {len(found)} micro-batches: the targets equal the inputs at a distance of {first.shift}."
    if shifts == {2}:
        raise Broken(causes.SHIFTED_TWICE.seen("", evidence, [loss.place]))
    if shifts == {0}:
        finding = causes.UNSHIFTED.seen("", evidence, [loss.place])
        try:
            is_autoencoder = moves(run, *next_tokens(first))
        except NotRun:  # only a replay tells a language model from an autoencoder
            raise Broken(replace(finding, severity="note")) from None
        if is_autoencoder:
            raise NotRun("the model sees its whole input, and may be meant to reproduce it")
        raise Broken(finding)


@law("run.padding-is-no-target", why="Padding is easy to predict, so the loss looks better and the words weigh less.")
def test_padding_is_ignored_and_the_end_token_is_not(run):
    """No padding is a target, and a token that ends every row is one."""
    found = [(loss, each) for loss, each in with_tokens(run) if each.shift == 1]
    if (pad := pad_id([each.ids for _, each in found])) is None:
        raise NotRun("its batches have no padding")
    place, total = found[0][0].place, sum(int(each.counted.sum()) for _, each in found)
    scored = [each.counted & (each.targets == pad) for _, each in found]
    after_padding = [own & (each.ids[:, : own.shape[1]] == pad) for own, (_, each) in zip(scored, found, strict=True)]
    if (count := sum(int(each.sum()) for each in after_padding)) > 0.02 * total:
        evidence = f"Observed: {count / total:.0%} of the targets are the token {pad}, which only fills rows up."
        raise Broken(causes.PADDING_COUNTED.seen("", evidence, [place]))
    # Where even the longest row of each batch ends in one such token, it was put there as an end.
    is_an_end = len(found) >= 3 and all(run_lengths(each.ids, pad)[1].min() == 1 for _, each in found)
    if is_an_end and not any(each.any() for each in scored):
        evidence = f"Observed: every row ends in the token {pad}, and it is never a target."
        raise Broken(causes.END_IGNORED.seen("", evidence, [place]))


@law("run.loss-is-of-logits", why="After two softmaxes the loss still falls, slowly, and never below a floor.")
def test_the_loss_gets_logits_with_their_classes_on_axis_1(run):
    """`cross_entropy` is given logits and `nll_loss` log-probabilities, each with its classes where torch expects."""
    for where, losses in ("micro-batches", first_losses(run)), ("batches of its validation", run.validations):
        if losses and losses[0].given and all(loss.given == losses[0].given for loss in losses):
            detail = "probabilities, after a softmax" if losses[0].given == "probabilities" else losses[0].given
            raise Broken(causes.NOT_LOGITS.seen(detail, f"Observed in {len(losses)} {where}.", [losses[0].place]))


@law("run.each-term-has-a-gradient", why="The term shows in the logged loss, so it seems to be at work.")
def test_no_term_of_the_loss_is_constant(run):
    """What is added to a cross-entropy before the backward pass has a gradient too."""
    plain = [each for each in run.backwards if each.is_only_losses and all(loss.share for loss in each.losses)]
    if not plain:
        raise NotRun("its loss is no sum of cross-entropies")
    rests = [each.value - sum(loss.share for loss in each.losses) for each in plain]
    if len(plain) >= 3 and all(
        abs(rest) > each.rounding * abs(each.value) for rest, each in zip(rests, plain, strict=True)
    ):
        evidence = f"Observed: {rests[0]:.3g} of the first loss, {plain[0].value:.3g}, has no gradient."
        raise Broken(causes.CONSTANT_TERM.seen("", evidence, [plain[0].place]))


@law("run.first-loss-is-sane", why="The first hundreds of steps then only shrink the logits.")
def test_the_first_loss_is_near_a_uniform_guess(run):
    """The first loss is at most three times that of guessing uniformly."""
    loss = first_losses(run)[0]
    mean, guess = loss.value / (1 if loss.reduction == "mean" else max(loss.count, 1)), math.log(max(loss.classes, 2))
    if mean > 3 * guess:
        raise Broken(causes.HIGH_START.seen(f"{mean:.3g}, and a uniform guess gives {guess:.3g}", "", [loss.place]))


@law("run.batches-differ", why="The loss falls faster than ever.", met_in="demo/examples.py:endless_batches")
def test_steps_get_different_batches(run):
    """Steps train on different batches. Using one batch on purpose, or all the data at once, is a choice."""
    steps = [step for step in run.steps if step.optimizer == 0 and step.backwards and all(step.state.batches)]
    if len(steps) < 4:
        raise NotRun("it needs the inputs of four steps")
    if all(step.state.batches == steps[0].state.batches for step in steps):
        last, taken = steps[-1].backwards[0], len(steps[0].backwards)
        has_more = not last.is_reused and max(last.stored // 4, run.batches_at_hand) > taken
        finding = causes.SAME_BATCH.seen("", f"Observed: {len(steps)} steps got equal inputs.", [last.place])
        raise Broken(finding if has_more else replace(finding, severity="note"))


def depends_on_its_mode(module):
    rate = getattr(module, "p", None) or getattr(module, "dropout", 0) if isinstance(module, DROPOUTS) else 0
    return rate > 0 or isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)


@law("run.trains-in-training-mode", why="Without dropout it overfits, from the first validation on.")
def test_training_goes_on_in_training_mode(run):
    """A model that began in training mode is in that mode for every later backward pass."""
    if not any(depends_on_its_mode(each) for model in run.models for each in model.modules()):
        raise NotRun("the model has no dropout and no batch norm")
    in_eval = [
        (number, each) for number, step in enumerate(run.steps, 1) for each in step.backwards if each.in_eval_mode
    ]
    if in_eval and run.backwards[0].in_eval_mode:
        raise Broken(replace(causes.LEFT_IN_EVAL.seen("is in eval mode from the start"), severity="note"))
    for number, backward in in_eval[:1]:
        later = run.steps[number - 1 :]
        later = later[:1] if later[0].evaluations else later  # after a validation, the next epoch may set it right
        if all(each.in_eval_mode for step in later for each in step.backwards):
            evidence = f"Observed from step {number} on."
            raise Broken(causes.LEFT_IN_EVAL.seen("is left in eval mode", evidence, [backward.place]))


@law(
    "run.validation-draws-nothing",
    why="The validation loss is then noisy and too high.",
    met_in="inference.py:evaluating",
)
def test_validation_runs_without_dropout(run):
    """A loss that is computed without gradients comes from a pass without dropout."""
    if not run.validations:
        raise NotRun("it did not validate")
    if all(each.drops for each in run.validations):
        evidence = f"Observed in {len(run.validations)} losses that were computed without gradients."
        raise Broken(causes.VALIDATES_DROPPING.seen("", evidence, [run.validations[0].place]))

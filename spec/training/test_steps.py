"""What happens between one optimizer step and the next: gradients, clipping, the schedule and the weights."""

import itertools
from collections import Counter
from dataclasses import replace
from functools import partial

from transformer_spec.core.clause import Broken, NotRun, clause
from transformer_spec.reports.wording import some
from transformer_spec.watching import causes
from transformer_spec.watching.tokens import aligned

law = partial(clause, source="torch.optim", met_in="demo/trainer.py:train")


def mostly(steps, is_so):
    """The steps of which something holds, if that is most of three or more. A single odd step is no habit."""
    found = [step for step in steps if is_so(step)]
    return found if len(found) >= 3 and 2 * len(found) > len(steps) else []


def needs_steps(run, count=4):
    if max(map(len, run.by_optimizer)) < count:
        raise NotRun(f"it needs {count} steps")


@law("run.gradients-are-its-own", why="Either way the loss still falls, to a worse model.")
def test_a_step_uses_the_gradients_of_its_own_window(run):
    """The gradient at a step is the sum of its own micro-batches': all of them, and no earlier one."""
    needs_steps(run)
    for steps in run.by_optimizer:
        if stale := mostly(steps, lambda step: step.is_stale):
            evidence = f"Observed: {len(stale)} of {len(steps)} steps began with the last one's gradients."
            raise Broken(causes.NEVER_CLEARED.seen("", evidence, [stale[0].place]))
        if wiped := mostly(steps, lambda step: any(each.wiped_earlier for each in step.backwards)):
            evidence = f"Observed: a step has {len(wiped[-1].backwards)} backward passes, and each starts from zero."
            raise Broken(causes.CLEARED_EARLY.seen("", evidence, [wiped[-1].backwards[-1].place]))


@law("run.tokens-weigh-alike", why="Otherwise accumulation does not equal one large batch, which is its whole point.")
def test_each_counted_token_weighs_the_same_in_a_step(run):
    """Over a step's micro-batches, each counted token weighs the same, and a mean is taken only once."""
    windows = [step for step in run.steps if len(step.backwards) > 1 and _has_one_loss_each(step)]
    if not windows:
        raise NotRun("no step had several micro-batches with one cross-entropy each")
    for step in windows:
        shortest, *_, longest = sorted(step.losses, key=lambda loss: loss.count)
        ratio = shortest.weight / longest.weight
        if ratio > 1.1 and abs(ratio * shortest.count / longest.count - 1) < 0.02 and aligned(longest):
            detail = f"more: at step {run.steps.index(step) + 1}, {ratio:.2g} times as much"
            evidence = f"Observed: its micro-batches have {shortest.count} and {longest.count} targets."
            raise Broken(causes.MEAN_OF_MEANS.seen(detail, evidence, [step.backwards[0].place]))
    if twice := mostly(windows, _is_divided_twice):
        evidence = f"Observed: the weights of a step's tokens add up to 1/{len(twice[0].backwards)}."
        raise Broken(causes.DIVIDED_TWICE.seen("", evidence, [twice[0].backwards[0].place]))


def _has_one_loss_each(step):
    is_one = all(len(each.losses) == 1 and each.losses[0].weight for each in step.backwards)
    return is_one and len({loss.place for loss in step.losses}) == 1


def _is_divided_twice(step):
    """A factor of 1/2 beside a second term is a choice of weights."""
    total = sum(loss.weight * loss.count for loss in step.losses)
    is_alone = all(abs(each.losses[0].share / each.value - 1) < 0.05 for each in step.backwards if each.value)
    return abs(total * len(step.backwards) - 1) < 0.01 and is_alone


@law("run.clipping-takes-effect", why="The run is then unprotected against the spike that clipping was meant for.")
def test_the_step_gets_the_clipped_gradients(run):
    """Gradients are clipped between the last backward pass and the step, and without a GradScaler's factor."""
    if not any(step.clips for step in run.steps):
        raise NotRun("it does not clip")
    needs_steps(run)
    for steps in run.by_optimizer:
        if late := mostly(steps, lambda step: step.clips and not any(each.is_in_time for each in step.clips)):
            evidence = f"Observed: the gradient's norm at a step is up to {max(s.gradient_norm for s in late):.3g}."
            raise Broken(causes.CLIP_LATE.seen("", evidence, [late[0].clips[0].place]))
        if scaled := mostly(steps, lambda step: step.clips and step.clips[-1].is_scaled):
            evidence = "Observed: the clip gets the gradients as the scaled backward pass left them."
            raise Broken(causes.CLIP_SCALED.seen("", evidence, [scaled[0].clips[-1].place]))
        if often := mostly(steps, lambda step: len(step.clips) == len(step.backwards) > 1):
            raise Broken(causes.CLIP_OFTEN.seen("", "", [often[0].clips[0].place]))


@law(
    "run.schedule-follows-the-updates",
    why="A run that never leaves its warm-up, or ends its decay early, still trains.",
)
def test_the_schedule_advances_with_updates_or_epochs(run):
    """A scheduler advances once for each update or for each epoch: not never, and not with each micro-batch."""
    scheduled = [steps for steps in run.by_optimizer if steps[0].schedule is not None]
    if not scheduled:
        raise NotRun("it has no scheduler of torch's")
    needs_steps(run)
    for steps in scheduled:
        advances = {id(b): _advance(a, b) for a, b in itertools.pairwise(steps)}
        is_constant = len({step.state.rate for step in steps}) == 1
        if is_constant and not any(advances.values()):
            if run.steps_its_scheduler:
                raise NotRun("its scheduler was not stepped yet, and may be after an epoch")
            evidence = f"Observed: it stood still for {len(steps)} steps, and no line of the script steps it."
            raise Broken(causes.NEVER_STEPPED.seen(f"{steps[0].state.rate:.3g}", evidence, [steps[0].place]))
        fast = mostly(steps[1:], lambda step, by=advances: by[id(step)] == len(step.backwards) > 1)
        if fast and not run.ranks and run.schedulers == len(scheduled):
            evidence = f"Observed: it advances by {len(fast[0].backwards)} between two updates."
            raise Broken(causes.TOO_FAST.seen(len(fast[0].backwards), evidence, [fast[0].place]))


@law(
    "run.validation-changes-nothing",
    why="How often one validates then decides what is learnt.",
    met_in="inference.py:evaluating",
)
def test_validation_leaves_the_weights_and_the_schedule_alone(run):
    """Two steps with a validation between them follow each other as any two do, but for an epoch's scheduler."""
    pairs = [pair for steps in run.by_optimizer for pair in itertools.pairwise(steps)]
    around, plain = [(a, b) for a, b in pairs if b.evaluations], [(a, b) for a, b in pairs if not b.evaluations]
    if not (around and plain):
        raise NotRun("it needs steps with a validation between them, and steps without")
    first = around[0][1]
    # A best state that is loaded again is the live one at first, and a constraint is applied after every step.
    if all(b.drift > a.update / 10 > 0 for a, b in around) and not any(b.drift for _, b in plain):
        evidence = f"Observed: a validation moves the weights by {first.drift:.2g} of their size."
        raise Broken(causes.VALIDATION_MOVES_WEIGHTS.seen("", evidence, [first.place]))
    if all(_advance(a, b) == 1 for a, b in plain) and all(_advance(a, b) == 1 + b.evaluations > 2 for a, b in around):
        evidence = f"Observed: it advances by {_advance(*around[0])} over a validation of {first.evaluations} batches."
        raise Broken(causes.VALIDATION_STEPS_SCHEDULE.seen("", evidence, [first.place]))


def _advance(earlier, later):
    return (later.schedule or 0) - (earlier.schedule or 0)


@law("run.what-learns-is-stepped", why="An embedding or a head that stays random is made up for by the other layers.")
def test_what_gets_a_gradient_is_stepped(run):
    """Every parameter that gets a gradient is in an optimizer. Training only a head or an adapter is a choice."""
    place = run.steps[0].place
    if run.holds_strangers and run.backwards:
        raise Broken(causes.STALE.seen("", "Observed: none of its parameters ever had a gradient.", [place]))
    learning = [each for each in run.weights if each.has_gradient]
    if not learning:
        raise NotRun("the optimizer's parameters are sharded, or in no module that was called")
    if left := [each for each in learning if each.decay is None]:
        share = 1 - sum(each.size for each in left) / sum(each.size for each in learning)
        names, evidence = some([f"`{each.name}`" for each in left], 3), f"Observed: the optimizers hold {share:.0%}."
        finding = causes.LEFT_OUT.seen(names, evidence, [place])
        is_a_choice = share < 0.3 or learning[-1].decay is not None and len(learning) - len(left) <= 4
        raise Broken(replace(finding, severity="note") if is_a_choice else finding)


@law("run.no-weight-is-stuck", why="An adapter whose factors are both zero trains nothing, and breaks nothing.")
def test_every_matrix_comes_to_have_a_gradient(run):
    """No two matrices of one part are both zero with zero gradients, once the first steps have been taken."""
    if not run.weights or run.weights_step < 4 or sum(step.state.rate > 0 for step in run.steps) < 4:
        raise NotRun("it needs the weights after four steps")
    stuck = [each.name for each in run.weights if each.is_stuck_at_zero and each.axes > 1]
    owners = Counter(name.removesuffix(".weight").removesuffix(".default").rpartition(".")[0] for name in stuck)
    if max(owners.values(), default=0) > 1:
        names, evidence = some([f"`{name}`" for name in stuck], 2), f"Observed at step {run.weights_step}."
        raise Broken(causes.STUCK.seen(names, evidence, [run.steps[0].place]))


@law("run.updates-are-kept", why="bfloat16 has 8 bits, so a weight of 1 ignores any update below 0.002.")
def test_half_precision_does_not_round_the_updates_away(run):
    """Most weights that have a gradient move at each step, once the learning rate has stopped rising."""
    level = [b for steps in run.by_optimizer for a, b in itertools.pairwise(steps) if a.state.rate >= b.state.rate > 0]
    if len(level) < 3:
        raise NotRun("its learning rate was still rising")
    if lost := mostly(level, lambda step: step.rounded_away > 0.5):
        evidence = f"Observed at a rate of {lost[-1].state.rate:.2g}: those weights have the same bits after a step."
        raise Broken(causes.ROUNDED_AWAY.seen(f"{lost[-1].rounded_away:.0%} of the", evidence, [lost[0].place]))


@law("run.gains-decay-alike", why="A filter by name misses the norm that is called `ln_f`.")
def test_parameters_of_one_role_decay_alike(run):
    """Either all gains of norms decay, or none does. If they do, some matrix does too."""
    gains = [each for each in run.weights if each.axes == 1 and each.name.endswith("weight") and each.decay is not None]
    if not gains:
        raise NotRun("it trains no gain")
    matrices = [each for each in run.weights if each.axes > 1 and each.decay is not None]
    is_one_optimizer = len(run.by_optimizer) == 1  # beside Muon, AdamW gets the vectors and decays them by default
    if is_one_optimizer and matrices and any(each.decay for each in gains) and not any(each.decay for each in matrices):
        raise Broken(causes.DECAY_SWAPPED.seen("", "Observed in the optimizer's groups.", [run.steps[0].place]))
    if 0 < len(decaying := [f"`{each.name}`" for each in gains if each.decay]) < len(gains):
        raise Broken(causes.DECAY.seen(some(decaying, 2)))


@law("run.snapshots-are-copies", why="The best model is then the last one, and the average is the model itself.")
def test_a_snapshot_does_not_share_the_weights_memory(run):
    """A variable that is named as an average of the weights, or as their best state to load later, is a copy."""
    if not run.weights:
        raise NotRun("the optimizer's parameters are sharded, or in no module that was called")
    for name, place in run.aliases:
        raise Broken(causes.ALIASED.seen(f"`{name}`", "Observed: its tensors have the weights' addresses.", [place]))

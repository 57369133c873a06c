"""How a module is run does not change what it computes: in training, with checkpoints, or on another device."""

from contextlib import contextmanager
from dataclasses import replace

import torch
from torch.utils.checkpoint import checkpoint

from transformer_spec.core.clause import ANY, Broken, NotRun, clause
from transformer_spec.core.compare import COARSE, difference
from transformer_spec.laws import dropout
from transformer_spec.laws.behaviour import draws
from transformer_spec.laws.modes import CHECKPOINT, DEVICE
from transformer_spec.spec.subjects import build
from transformer_spec.tracing.ops import REFUSALS, defined_at
from transformer_spec.tracing.pretence import as_if_on_a_gpu
from transformer_spec.tracing.standins import as_torch_has_them, standing_in
from transformer_spec.tracing.trace import trace_of


def checkpointed(shape, sizes, seed):
    subject = build("encoder", shape, sizes, seed)
    return replace(subject, call=lambda case: checkpoint(subject.call, case, use_reentrant=False))


SUBJECTS = {"checkpointed": checkpointed}


@contextmanager
def if_it_runs(how):
    """Whether a module must run that way is another clause's matter."""
    try:
        yield
    except REFUSALS as error:
        raise NotRun(f"it does not run {how}") from error


def in_training(subject, case):
    with if_it_runs("in training mode"), subject.training(), standing_in():
        trace = trace_of(subject.module, subject.call, case.unmasked())
    if not dropout.sites(trace):
        raise NotRun("it has no dropout")
    return trace


@clause(
    "dropout.follows-the-mode",
    source="torch.nn.Dropout",
    why="A module that switches its dropout off for good overfits from the first validation on.",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=ANY,
    slow=True,
)
def test_a_call_in_eval_mode_leaves_dropout_on_for_training(subject, case):
    """After a call in eval mode, training mode drops wherever it did before."""
    before = [node.place for node in dropout.sites(in_training(subject, case))]
    subject(case.unmasked())
    with subject.training():
        later = trace_of(subject.module, subject.call, case.unmasked())
    after = [node.place for node in dropout.sites(later)]
    if len(after) < len(before) and not dropout.skips_at_random(later):
        evidence = f"Observed: {len(before)} dropouts act before such a call and {len(after)} after it."
        raise Broken(dropout.LEFT_OFF.seen("", evidence, [place for place in before if place not in after][:1]))


@clause(
    "dropout.is-sound-where-it-falls",
    source="Srivastava et al., Dropout §10; Vaswani et al. §5.4",
    why="Otherwise the trained model is another than the one that is evaluated.",
    formula="mean(dropout(x)) = x; weights = dropout(softmax(scores))",
    met_in="attention.py:attend",
    kinds=ANY,
    slow=True,
)
def test_dropout_keeps_the_mean_and_spares_the_scores(subject, case):
    """Dropout keeps the mean of what it falls on, and does not fall on scores before their softmax."""
    trace = in_training(subject, case)
    for node in dropout.on_scores(trace):
        raise Broken(
            dropout.ON_SCORES.seen("", "Observed in training mode: the softmax reads its result.", [node.place])
        )
    for random in {node.place: node for node in draws(trace)}.values():
        share, noise = dropout.kept_share(random), 3 / (dropout.DRAWS * random.size) ** 0.5
        if share is not None and abs(share - 1) > 0.03 + noise:
            evidence = f"Observed over {dropout.DRAWS} draws in training mode."
            raise Broken(dropout.RESCALING.seen(f"{share:.2f}", evidence, [random.place]))


@clause(
    "gradient.checkpointing-changes-nothing",
    source="torch.utils.checkpoint",
    why="The outputs stay right while the backward pass recomputes another layer, other dropout, or nothing at all.",
    met_in="encoder.py:TransformerEncoder",
    kinds=ANY,
    slow=True,
)
def test_checkpoints_give_the_gradients_of_plain_calls(subject, case):
    """In training, every gradient is the same whether a checkpoint recomputes its function or simply calls it."""
    frozen = {id(each) for each in subject.frozen}
    learning = {name: each for name, each in subject.module.named_parameters() if id(each) not in frozen}
    learning = {name: each for name, each in learning.items() if each.requires_grad}

    def gradients():
        with subject.training(), as_it_is_trained(subject):
            found = subject.backward(case.unmasked(), list(learning.values()))
        return [torch.zeros_like(each) if g is None else g for each, g in zip(learning.values(), found, strict=True)]

    with standing_in() as calls:
        with if_it_runs("in training mode"), subject.training(), torch.no_grad():
            subject(case.unmasked())
        if not calls["checkpoint"]:
            raise NotRun("it takes no checkpoint")
        plain, again = gradients(), gradients()
    if any(difference(one, other, 1) > COARSE for one, other in zip(plain, again, strict=True)):
        raise NotRun("two steps of training differ anyway")
    with as_torch_has_them():
        pairs = dict(zip(learning, zip(gradients(), plain, strict=True), strict=True))
    scale = max((float(each.abs().max()) for each in plain if each.numel()), default=1)
    if wrong := [name for name, pair in pairs.items() if difference(*pair, scale) > COARSE]:
        evidence = f"Observed in training mode, on {len(wrong)} of {len(pairs)} parameters."
        raise Broken(CHECKPOINT.seen(f"`{wrong[0]}` and others", evidence, [defined_at(subject.module)]))


@contextmanager
def as_it_is_trained(subject):
    """A frozen embedding is what cuts a reentrant checkpoint off."""
    thawed = [each for each in subject.frozen if each.requires_grad]
    try:
        for each in thawed:
            each.requires_grad_(False)
        yield
    finally:
        for each in thawed:
            each.requires_grad_()


@clause(
    "call.same-on-every-device",
    source="torch.nn",
    why="Tests run on the CPU and training on a GPU, so a mask that one branch lacks is seen by nobody.",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=ANY,
    slow=True,
)
def test_the_branch_for_a_gpu_gives_the_same(subject, case):
    """Code that is told that its tensors are on a GPU gives the same output, where the CPU can run that branch."""
    if subject.device.type != "cpu":
        raise NotRun("it is on another device already")
    with torch.no_grad():
        with if_it_runs("its branch for a GPU on the CPU"), as_if_on_a_gpu():
            other = subject(case.map_inputs(torch.clone))
        first, second = (subject(case.map_inputs(torch.clone)) for _ in range(2))
    if difference(second, first) > COARSE:
        raise NotRun("two calls differ anyway")
    if (gap := difference(other, first)) > COARSE:
        raise Broken(DEVICE.seen("", f"Observed: the output is off by {gap:.2g}.", [defined_at(subject.module)]))

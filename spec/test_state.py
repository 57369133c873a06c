"""Calls and parameters: a call has no side effects, rows do not mix, and every weight can learn."""

import torch

from transformer_spec.core.clause import ANY, BLOCKS, MODEL, MODULE, POSITIONAL, Need, clause
from transformer_spec.core.weights import unregistered


@clause(
    "call.eval-is-deterministic",
    source="tutorial §1.1, §1.4",
    why="Dropout that ignores the mode, or state kept between calls, makes every evaluation noisy.",
    formula="f(x) = f(x), in eval mode",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=ANY,
    claims=[38, 104],
)
def test_two_calls_in_eval_mode_agree(subject, case):
    """In eval mode the same input gives the same output, whatever was computed in between."""
    first = subject(case)
    subject(subject.case(case.seed + 1))
    subject.assert_same(subject(case), first)


@clause(
    "call.inputs-are-left-alone",
    source="torch.nn",
    why="An operation in place corrupts the caller's tensor, which is often the residual.",
    formula="x after f(x) = x before",
    met_in="positions.py:PositionalEncoding.forward",
    kinds=ANY,
)
def test_a_call_does_not_write_to_its_inputs(subject, case):
    """The caller's tensors hold the same values after the call."""
    given = case.map_inputs(torch.clone)
    with torch.no_grad():
        subject(given)
    for stream, tensor in case.inputs.items():
        assert torch.equal(given.inputs[stream], tensor), f"the input `{stream}` was changed"


@clause(
    "call.rows-are-independent",
    source="tutorial §1.1",
    why="Mixed-up batch and length axes run without an error, and let sentences read each other.",
    formula="f(batch)[row] = f(batch[row])",
    met_in="attention.py:MultiheadAttention.split_heads",
    kinds=ANY,
    needs=[Need.ROWS],
    claims=[4],
)
def test_a_row_gives_the_same_alone_as_in_a_batch(subject, case):
    """A sentence gives the same output alone as in a batch, in whichever row it stands."""
    output, rows = subject(case), range(len(case.x))
    subject.assert_same(subject(case.rows([rows[-1]])), output[-1:])
    subject.assert_same(subject(case.rows(rows[::-1])), output.flip(0))


@clause(
    "parameters.all-are-registered",
    source="torch.nn",
    why="Layers in a plain list run, but are never trained, moved or saved.",
    met_in="encoder.py:TransformerEncoder",
    kinds=ANY,
)
def test_no_parameter_hides_in_a_plain_list(subject, case):
    """Every parameter is among `parameters()`, where optimisers, `to()` and `state_dict()` look for it."""
    assert not (hidden := unregistered(subject.module)), f"not registered: {', '.join(hidden)}"


@clause(
    "parameters.each-has-one-role",
    source="tutorial §1.2, §1.3",
    why="`[layer] * n` repeats one layer, so the model has a fraction of the weights that it seems to have.",
    met_in="encoder.py:TransformerEncoder",
    kinds=BLOCKS + MODEL + MODULE,
    needs=[Need.SLOTS],
    claims=[58, 76, 85],
)
def test_no_weight_serves_twice(subject, case):
    """No two projections, norms or layers share a weight, but for biases by distance and a list that is run again."""
    seen = {}
    for role in (each for each in subject.slots if not (each.endswith(".distance.weight") or each in subject.computed)):
        assert (other := seen.setdefault(subject.slots[role].start, role)) == role, f"{role} and {other} are one weight"


@clause(
    "parameters.all-are-trained",
    source="tutorial §2.3",
    why="A part that is built and never called, or is detached, keeps its random weights for good.",
    met_in="decoder.py:TransformerDecoderLayer.forward",
    kinds=BLOCKS + MODEL,
)
def test_every_parameter_gets_a_gradient(subject, case):
    """The output depends on every parameter, and the backward pass reaches each one."""
    exempt = {id(parameter) for parameter in subject.exempt}
    named = {name: parameter for name, parameter in subject.module.named_parameters() if id(parameter) not in exempt}
    trainable = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    gradients = dict(zip(trainable, subject.backward(case.unmasked(), list(trainable.values())), strict=True))
    assert not (idle := [name for name in named if gradients.get(name) is None]), f"no gradient: {', '.join(idle)}"


@clause(
    "gradient.is-the-slope-of-the-output",
    source="calculus",
    why="A detached path gives the right outputs and the wrong updates.",
    formula="gradient . d = (f(x + h d) - f(x - h d)) / 2h",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=BLOCKS + POSITIONAL,
    needs=[Need.FLOAT64],
)
def test_the_backward_pass_matches_a_finite_difference(subject, case):
    """The gradient of each input is the slope of the output, so no path is detached."""
    gradients, step = subject.gradients(case), 1e-8  # small enough that no ReLU changes side
    for stream, x in case.inputs.items():
        direction = case.noise(x, draw=3)
        with torch.no_grad():
            ahead, behind = (subject(case.with_inputs(**{stream: x + by * direction})) for by in (step, -step))
        upstream = case.noise(ahead, draw=7)
        slope, claimed = ((ahead - behind) * upstream).sum() / (2 * step), (gradients[stream] * direction).sum()
        allowed = 1e-3 * gradients[stream].norm() + 1e-5 * (ahead * upstream).norm()
        assert abs(slope - claimed) <= allowed, f"along `{stream}` the slope is {slope:.4g}, the gradient {claimed:.4g}"

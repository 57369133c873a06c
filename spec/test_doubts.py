"""Clauses that some sound modules fail. `check` runs one only to confirm a cause that the reading suspects."""

from functools import partial

import torch

from transformer_spec.core.clause import ANY, BLOCKS, ENCODERS, MODEL, MODULE, ROTARY, Need, clause
from transformer_spec.core.compare import difference
from transformer_spec.spec.modern.subjects import decoder
from transformer_spec.tracing.ops import REFUSALS, describe

SUBJECTS = {"modern": decoder}
in_doubt = partial(clause, source="this project", needs=[Need.DOUBT], slow=True)


@in_doubt(
    "call.runs",
    why="A `squeeze` without an axis, or a reshape by the wrong length, works until the last batch has one row.",
    met_in="attention.py:MultiheadAttention.split_heads",
    kinds=ANY,
)
def test_a_module_runs_and_keeps_its_axes(subject, case):
    """A module runs on the sizes and masks that it is meant for, and its output has the same axes on all of them."""
    try:
        subject(case)
        returned = subject.returned or subject.call
        ranks = [returned(each.unmasked()).ndim for each in (case, case.rows([0] * 2))]
    except REFUSALS as error:
        raise AssertionError(f"it raises {describe(error)}") from None
    assert ranks[0] == ranks[1], f"its output has {ranks[0]} axes, and otherwise {ranks[1]}"


@in_doubt(
    "call.reads-every-input",
    why="A decoder that never reads its memory is still a language model, and its loss still falls.",
    met_in="decoder.py:TransformerDecoderLayer.forward",
    kinds=BLOCKS + MODEL + MODULE,
)
def test_every_input_reaches_the_output(subject, case):
    """Other values in any one input give another output."""
    case, other = (subject.case(seed, masked=False) for seed in (case.seed, case.seed + 1))
    for stream, values in other.inputs.items():
        subject.assert_differs(subject(case.with_inputs(**{stream: values})), subject(case))


@in_doubt(
    "parameters.each-moves-the-output",
    why="A weight whose effect cancels out, or half of whose rows are never read, has a gradient of zeros.",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=BLOCKS + MODEL + MODULE,
    needs=[Need.DOUBT, Need.SLOTS],
)
def test_no_weight_has_a_gradient_of_zeros(subject, case):
    """In eval mode or in training, each parameter but a key's bias moves the output, and so does each row of V."""
    by_role = {id(each): role for role, slot in subject.slots.items() for each in slot.parameters}
    idle = {id(each) for each in subject.exempt} | {key for key, role in by_role.items() if role.endswith(".k.bias")}
    named = {name: each for name, each in subject.module.named_parameters() if id(each) not in idle}
    found = [subject.backward(case.unmasked(), list(named.values()))]
    with subject.training():
        found.append(subject.backward(case.unmasked(), list(named.values())))
    for (name, weight), *gradients in zip(named.items(), *found, strict=True):
        size = sum((each.abs() for each in gradients if each is not None), torch.zeros_like(weight))
        sizes = size.amax(1) if by_role.get(id(weight), "").endswith(".v.weight") else size.max()
        assert (sizes > 1e-11).all(), f"`{name}`, or a row of it, does not move the output"


@in_doubt(
    "attention.takes-large-scores",
    why="Scores grow during training, and an `exp` that is not steadied then overflows.",
    formula="softmax(s) = exp(s - max s) / sum(exp(s - max s))",
    met_in="attention.py:masked_softmax",
    kinds=BLOCKS,
)
def test_large_scores_stay_finite(subject, case):
    """With scores in the thousands, the output is still finite."""
    with subject.loaded({role: weight * 1e4 for role, weight in subject.weights().items() if ".q." in role}):
        assert subject(case.unmasked()).isfinite().all(), "the output is not finite"


@in_doubt(
    "attention.distance-is-no-gain",
    why="With the sign of a bias by distance turned, the model still trains, and attends most to what is farthest.",
    met_in="attention.py:attend",
    kinds=("attention", *ENCODERS),
)
def test_a_far_key_gets_no_more_weight_for_being_far(subject, case):
    """Where all scores are otherwise equal, the first key counts no more for the last query than the key before it."""
    weights = subject.weights()
    first = next(role for role in weights if role.endswith(".q.weight")).removesuffix("q.weight")
    quiet = [role for role in weights if ".q." in role or (".out." in role and not role.startswith(first))]
    case = case.unmasked().map_inputs(lambda x: x[:, :1].expand_as(x).clone().requires_grad_())
    values = case.inputs.get("value", case.inputs.get("memory", case.x))
    with subject.loaded({role: torch.zeros_like(weights[role]) for role in quiet}):
        last = subject(case)[:, -1]
        (pull,) = torch.autograd.grad(last, values, case.noise(last))
    far, near = pull[:, 0].norm(), pull[:, -2].norm()
    assert far <= near * 1.001, f"the first key counts {far / near:.3g} times as much"


@clause(
    "rotary.turns-with-the-position",
    source="Su et al., RoFormer §3.2",
    why="Angles that follow the row or the head cancel in every score, and the model is blind to order.",
    met_in="modern/attention.py:rotate",
    kinds=BLOCKS + MODEL + ROTARY,
    needs=[Need.DOUBT, Need.ROTARY],
    slow=True,
)
def test_each_position_is_turned_otherwise(subject, case):
    """A query is turned otherwise at the second position than at the first."""
    for attention in (each for each in subject.measured if each.turns):
        queries, _ = attention.turns
        assert difference(queries[1], queries[0]) > 1e-6, f"in {attention.name}, all positions are turned alike"

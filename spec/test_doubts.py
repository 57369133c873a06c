"""Clauses that some sound modules fail. `check` runs one only to confirm a cause that the reading suspects."""

from functools import partial

import torch

from transformer_spec.core.clause import (
    ANY,
    BLOCKS,
    ENCODERS,
    LAYERED,
    MODEL,
    MODULE,
    PARTS,
    ROTARY,
    Need,
    NotRun,
    clause,
)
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
    kinds=BLOCKS + MODEL + MODULE + PARTS,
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
    far, near = pull_of_keys(subject, case)
    assert far <= near * 1.001, f"the first key counts {far / near:.3g} times as much"


def pull_of_keys(subject, case):
    """Of the first and of the last but one, on the last query, with all products of queries and keys at zero."""
    weights = subject.weights()
    first = next(role for role in weights if role.endswith(".q.weight")).removesuffix("q.weight")
    quiet = [role for role in weights if ".q." in role or (".out." in role and not role.startswith(first))]
    case = case.unmasked().map_inputs(lambda x: x[:, :1].expand_as(x).clone().requires_grad_())
    values = case.inputs.get("value", case.inputs.get("memory", case.x))
    with subject.loaded({role: torch.zeros_like(weights[role]) for role in quiet}):
        last = subject(case)[:, -1]
        (pull,) = torch.autograd.grad(last, values, case.noise(last))
    return pull[:, 0].norm(), pull[:, -2].norm()


@in_doubt(
    "attention.tells-where-a-key-stands",
    why="A bias that follows the query alone cancels in the softmax, and leaves the model blind to order.",
    met_in="modern/attention.py:rotate",
    kinds=("attention", *ENCODERS, *MODEL),
)
def test_the_order_of_earlier_keys_counts(subject, case):
    """Where the first attention is given positions, its last query can tell the first key from the second."""
    if Need.UNORDERED in subject.offers and Need.CONTRACT in subject.offers:
        raise NotRun("its positions are added before its layers")
    case, outs = case.unmasked(), [role for role in subject.slots if ".out." in role]
    later = [role for role in outs if role.partition(".out.")[0] != outs[0].partition(".out.")[0]]
    swapped = case.map_inputs(lambda x: x[:, [1, 0, *range(2, x.size(1))]])
    with subject.loaded({role: torch.zeros_like(subject.slots[role].read()) for role in later}):
        subject.assert_differs(subject(swapped)[:, -1], subject(case)[:, -1])


@in_doubt(
    "layer.input-passes-a-silent-attention",
    why="A product in place of the residual sum lets nothing through while the attention's output is small.",
    formula="y = x + attention(x)",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=LAYERED + MODULE,
    needs=[Need.DOUBT, Need.SLOTS],
)
def test_the_input_passes_where_attention_gives_nothing(subject, case):
    """With every attention's output at zero, a layer's output still depends on its input."""
    silent = {role: torch.zeros_like(weight) for role, weight in subject.weights().items() if ".out." in role}
    if not any(".ff" in role or "ff." in role for role in subject.slots):
        raise NotRun("it has no feed-forward, and may be no layer")
    with subject.loaded(silent):
        subject.assert_differs(subject(subject.case(case.seed + 1, masked=False)), subject(case.unmasked()))


@in_doubt(
    "call.leaves-nothing-behind",
    why="A mask that is kept from the first call is right for the first batch only.",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=BLOCKS,
    needs=[Need.DOUBT, Need.PADDING],
)
def test_a_call_obeys_its_own_mask_after_another(subject, case):
    """After a call in which nothing is padding, a call with padding gives another result."""
    without = case.with_masks({stream: torch.zeros_like(mask) for stream, mask in case.padding.items()})
    first = subject.scored(subject.call(without), case)
    subject.assert_differs(subject(case.with_masks(case.padding)), first)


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

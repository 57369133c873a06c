"""Attention: softmax(Q K^T / sqrt(head width)) V in each head, between four projections."""

import torch

from transformer_spec.core.clause import ATTENTION, BLOCKS, POSITIONAL, Need, clause
from transformer_spec.spec.chosen import identity_weights, must_run, qkv, the_attention


@clause(
    "shape.output-is-shaped-like-the-query",
    source="tutorial §1.1-1.4",
    why="A residual adds the output to the input, and broadcasting can hide a wrong shape while two sizes are equal.",
    formula="[batch, query, width] in and out, for any number of keys",
    met_in="attention.py:MultiheadAttention.merge_heads",
    kinds=BLOCKS + POSITIONAL,
    claims=[5, 7, 30, 31, 50, 60, 73, 102],
)
def test_the_output_has_one_row_per_query(subject, case):
    """The output has the batch, length and width of the query, however long the keys are."""
    width = subject.slots["attention.v.weight"].shape[0] if narrow(subject) else case.x.shape[-1]
    with must_run(f"a call on inputs of shapes {[list(x.shape) for x in case.inputs.values()]}"):
        shape, expected = list(subject(case).shape), [*case.x.shape[:2], width]
    assert shape == expected, f"the output has shape {shape}, expected {expected}"


def narrow(subject):
    """A single head with no output projection returns its own width."""
    return "attention.v.weight" in subject.slots and "attention.out.weight" not in subject.slots


@clause(
    "attention.formula",
    source="tutorial §1.1; Vaswani et al. §3.2",
    why="Nearly any mix of the values still trains, so a slip here shows only as a worse model.",
    formula="concat_h(softmax(Q_h K_h^T / sqrt(d) + mask) V_h) W_out",
    met_in="attention.py:attend",
    kinds=ATTENTION,
    needs=[Need.BARE],
    claims=[8, 10, 11, 14, 17, 19, 20, 21, 24, 25, 33],
)
def test_attention_is_the_published_formula(subject, case):
    """Q, K and V are projected and cut into heads; each takes softmax(Q K^T / sqrt(d)) V; one Linear joins them."""
    form, weights = the_attention(subject), subject.weights()

    def linear(name, x):
        return x @ weights[f"attention.{name}.weight"].T + weights.get(f"attention.{name}.bias", 0)

    projected = (linear(name, x).chunk(form.heads, -1) for name, x in zip("qkv", qkv(subject, case), strict=True))
    mask = form.mask(case.bias(form.site))[:, 0]
    heads = [(q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1) @ v for q, k, v in zip(*projected, strict=True)]
    subject.assert_same(subject(case), subject.scored(linear("out", torch.cat(heads, -1)), case))


@clause(
    "attention.scale",
    source="tutorial §1.1; Vaswani et al. §3.2.1",
    why="Unscaled scores grow with the head width, the softmax saturates, and its gradients vanish.",
    formula="scores = Q K^T / sqrt(d), with d = width / heads",
    met_in="attention.py:attend",
    kinds=ATTENTION,
    needs=[Need.BARE, Need.WRITABLE],
    claims=[10],
)
def test_scores_are_divided_by_the_root_of_the_head_width(subject, case):
    """When all features of a word are equal, q k scores sqrt(d) q k, with d the width of one head."""
    form = the_attention(subject)
    case = case.unmasked().map_inputs(lambda x: x[..., :1].expand_as(x) / 2)
    q, k, v = (x[..., :1] for x in qkv(subject, case))
    root = (case.x.shape[-1] / form.heads) ** 0.5
    expected = (root * q @ k.mT + form.mask(case.bias(form.site))[:, 0]).softmax(-1) @ v
    with subject.loaded(identity_weights(subject)):
        subject.assert_same(subject(case), expected.expand_as(case.x))


@clause(
    "attention.heads-are-contiguous-slices",
    source="tutorial §1.1",
    why="A reshape without its transpose has the right shape, and mixes words, rows or heads.",
    formula="Q_h = Q[..., h d : (h + 1) d]",
    met_in="attention.py:MultiheadAttention.split_heads",
    kinds=ATTENTION,
    needs=[Need.BARE, Need.WRITABLE],
    claims=[16, 17, 20, 24, 25],
)
def test_a_head_sees_only_its_own_slice(subject, case):
    """With identity projections, changing the last head's slice of the features changes that slice alone."""
    start = case.x.shape[-1] - case.x.shape[-1] // the_attention(subject).heads
    changed = case.map_inputs(lambda x: torch.cat([x[..., :start], x[..., start:] + case.noise(x)[..., start:]], -1))
    with subject.loaded(identity_weights(subject)):
        before, after = subject(case), subject(changed)
    subject.assert_same(after[..., :start], before[..., :start])
    subject.assert_differs(after[..., start:], before[..., start:])


@clause(
    "attention.weights-sum-to-one",
    source="tutorial §1.1, §3",
    why="A softmax over the wrong axis, or a mask applied after it, makes the output's size depend on the padding.",
    formula="sum over keys of weights[query, key] = 1",
    met_in="attention.py:masked_softmax",
    kinds=ATTENTION,
    needs=[Need.BARE, Need.WRITABLE],
    claims=[11, 13, 21, 146],
)
def test_each_query_takes_a_weighted_average_of_the_values(subject, case):
    """If all keys carry the same value, every query returns that value, under any mask."""
    stream = next(iter(subject.design.stages[0].inputs[2]))
    values = case.inputs[stream].clone()
    values[..., 0] = 1.0  # the other features still vary, so the scores do
    first_feature = torch.zeros_like(subject.weights()["attention.v.weight"])
    first_feature[:, 0] = 1.0
    with subject.loaded(identity_weights(subject, "v", "out") | {"attention.v.weight": first_feature}):
        output = subject(case.with_inputs(**{stream: values}))
    subject.assert_same(output, subject.scored(torch.ones_like(output), case))


@clause(
    "attention.keys-are-a-set",
    source="tutorial §1.1",
    why="Order should come only from the positions. Otherwise keys have been parted from their values.",
    formula="attention(Q, P K, P V) = attention(Q, K, V), for any permutation P",
    met_in="attention.py:attend",
    kinds=ATTENTION,
    needs=[Need.MEMORY, Need.UNORDERED],
    claims=[12, 90],
)
def test_the_order_of_the_keys_is_irrelevant(subject, case):
    """Reordering the keys together with their values changes nothing."""
    case = case.unmasked()
    rolled = {stream: tensor.roll(1, 1) for stream, tensor in case.inputs.items() if stream != "x"}
    subject.assert_same(subject(case.with_inputs(**rolled)), subject(case))


@clause(
    "attention.queries-are-answered-alone",
    source="tutorial §1.1",
    why="If queries mix, a word can read the future around any mask, and decoding differs from training.",
    formula="output[i] = attention(Q[i], K, V)",
    met_in="attention.py:masked_softmax",
    kinds=ATTENTION,
    needs=[Need.MEMORY],
    claims=[12],
)
def test_a_query_does_not_depend_on_the_others(subject, case):
    """Changing the first query leaves the answers to all other queries as they were."""
    first = (torch.arange(case.sizes.length) == 0).expand(case.sizes.batch, -1)
    subject.assert_same(subject(case.redrawn("x", first))[:, 1:], subject(case)[:, 1:])


@clause(
    "attention.self-attention-is-no-special-case",
    source="tutorial §1.1",
    why="A shortcut taken when `query is key` is a second implementation, and can drift from the first.",
    formula="attention(x, x, x) = attention(copy(x), copy(x), copy(x))",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=ATTENTION,
    needs=[Need.MEMORY, Need.BARE],
    claims=[15],
)
def test_one_tensor_may_be_query_key_and_value(subject, case):
    """Passing one tensor as query, key and value equals passing three copies of it."""
    same = case.unmasked().with_inputs(**dict.fromkeys(case.inputs, case.x))
    subject.assert_same(subject(same), subject(same.map_inputs(torch.clone)))

"""What the tutorial's blocks promise beyond any Transformer: float masks, weights on request, the worked examples."""

import torch

from transformer_spec.core.case import SITES, Sizes, additive, future
from transformer_spec.core.clause import ATTENTION, BLOCKS, POSITIONAL, Need, clause
from transformer_spec.spec.chosen import (
    added,
    equal_scores,
    identity_weights,
    must_run,
    qkv,
    require_formula,
    the_attention,
)


@clause(
    "attention.weights-on-request",
    source="tutorial §1.1",
    why="A picture of attention is worthless if it shows other weights than were used.",
    formula="output_h = weights_h V_h",
    met_in="attention.py:attend",
    kinds=ATTENTION,
    needs=[Need.WEIGHTS, Need.BARE],
    claims=[12, 20],
)
def test_the_returned_weights_are_the_ones_used(subject, case):
    """The weights are [batch, head, query, key], and applying them to the values gives the output."""
    form = the_attention(subject)
    with subject.loaded(identity_weights(subject, "v", "out")):
        weights, output = subject.attention_weights(case), subject(case)
    assert weights.shape == (case.sizes.batch, form.heads, *map(case.sizes.of, SITES[form.site]))
    values = qkv(subject, case)[2].chunk(form.heads, -1)
    subject.assert_same(output, torch.cat([weights[:, head] @ v for head, v in enumerate(values)], -1))


@clause(
    "mask.float-equals-bool",
    source="tutorial §3.1, §3.2",
    why="Code written for torch.nn passes either type.",
    formula="True = -inf, False = 0",
    met_in="masks.py:additive",
    kinds=BLOCKS,
    needs=[Need.CONTRACT],
    claims=[150, 154],
)
def test_minus_infinity_means_true(subject, case):
    """A float mask of 0 and -inf does what the boolean mask of False and True does."""
    with must_run("a call with float masks"):
        output = subject(case.map_masks(additive))
    subject.assert_same(output, subject(case))


@clause(
    "mask.floats-are-added",
    source="tutorial §1.1",
    why="A float mask can carry a bias, which must not be scaled with the scores.",
    formula="softmax(Q K^T / sqrt(d) + mask)",
    met_in="attention.py:masked_softmax",
    kinds=ATTENTION,
    needs=[Need.CONTRACT],
    claims=[35],
)
def test_a_float_mask_is_added_to_the_scaled_scores(subject, case):
    """Any float mask is added to the scores after they are scaled and before the softmax."""
    require_formula(subject, case.unmasked())
    case = case.map_masks(lambda mask: case.noise(mask.double()))
    subject.assert_same(subject(case), subject.formula(case))


@clause(
    "mask.worked-example-padding",
    source="tutorial §3.1, figures",
    why="These are the numbers of the tutorial's figure.",
    met_in="attention.py:masked_softmax",
    kinds=ATTENTION,
    needs=[Need.CONTRACT],
    claims=[147, 149],
    slow=True,
)
def test_two_pads_among_eight_keys(subject, case):
    """Eight equal scores weigh 1/8 each; with the last two masked, the other six weigh 1/6 and the pads 0."""
    unmasked, masked = equal_scores(subject), equal_scores(subject, padding=torch.arange(8) >= 6)
    subject.assert_same(unmasked, torch.full_like(unmasked, 1 / 8))
    subject.assert_same(masked, masked.new_tensor([1 / 6] * 6 + [0, 0]).expand_as(masked))


@clause(
    "mask.worked-example-triangle",
    source="tutorial §3.2, figures",
    why="These are the numbers of the tutorial's figure.",
    met_in="attention.py:masked_softmax",
    kinds=ATTENTION,
    needs=[Need.CONTRACT],
    claims=[153, 154, 155, 156],
    slow=True,
)
def test_a_triangle_over_equal_scores(subject, case):
    """Under a triangular mask, row i of equal scores weighs 1/i on its first i keys and 0 on the rest."""
    weights = equal_scores(subject, pairs=additive(future(6, 8)))
    expected = weights.new_tensor([[1 / i] * i + [0] * (8 - i) for i in range(1, 7)])
    subject.assert_same(weights, expected.expand_as(weights))


@clause(
    "mask.an-empty-row-attends-to-nothing",
    source="torch.nn's layers",
    why="A finite fill would spread such a query evenly over the keys that it must not see.",
    formula="weights = 0 where all keys are blocked",
    met_in="attention.py:masked_softmax",
    kinds=ATTENTION,
    needs=[Need.CONTRACT],
)
def test_a_query_without_keys_returns_the_output_bias(subject, case):
    """A query whose keys are all blocked gives none of them any weight."""
    site = the_attention(subject).site
    output = subject(case.with_masks(pairs={site: torch.ones_like(case.pairs[site])}))
    subject.assert_same(output, subject.weights()["attention.out.bias"].expand_as(output))


@clause(
    "mask.works-in-half-precision",
    source="torch.nn",
    why="A fill of -1e9 overflows as soon as training uses mixed precision.",
    met_in="masks.py:additive",
    kinds=ATTENTION,
    needs=[Need.CONTRACT],
)
def test_masking_does_not_overflow(subject, case):
    """Masks work in float16, whose range ends at 65504."""
    subject.module.half()
    with must_run("float16"):
        output = subject(case.to(torch.float16))
    assert output.isfinite().all(), "the output is not finite"


@clause(
    "positions.carry-distance",
    source="tutorial §1.4",
    why="It is the reason for sines and cosines: attention can find a word by its distance.",
    formula="PE(p) . PE(p + k) = sum over i of cos(k / 10000^(2i/d))",
    met_in="positions.py:sinusoids",
    kinds=POSITIONAL,
    needs=[Need.SINUSOID, Need.CONTRACT],
    claims=[93],
)
def test_the_product_of_two_encodings_depends_on_their_distance(subject, case):
    """PE(p) . PE(p + k) is the same for every p, over the complete sine and cosine pairs."""
    table = added(subject, subject.case(sizes=Sizes(1, 100, 1)))[0, :, : case.x.shape[-1] // 2 * 2]
    distance = case.sizes.length
    products = (table[:-distance] * table[distance:]).sum(-1)
    assert (products - products[0]).abs().max() < 1e-3, "the product changes with the position"

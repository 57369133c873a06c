"""Masks: a blocked key gets no weight, and the other keys share all of it."""

import torch

from transformer_spec.core.case import SITES, Case, additive, future
from transformer_spec.core.clause import ATTENTION, BLOCKS, Need, clause
from transformer_spec.spec.chosen import equal_scores, must_run, the_attention


def with_new_padding_values(case, times=1.0):
    for stream, mask in case.padding.items():
        case = case.redrawn(stream, mask, times)
    return case


def real(output, case):
    return output[~case.padding["x"]] if "x" in case.padding else output


@clause(
    "mask.padding-is-invisible",
    source="tutorial §3.1",
    kinds=BLOCKS,
    needs=[Need.PADDING],
    claims=[36, 55, 60, 82, 83, 87, 148, 150],
)
def test_padded_keys_never_reach_the_output(subject, case):
    """Whatever stands at a padded position, the output at the real positions is the same."""
    subject.assert_same(real(subject(with_new_padding_values(case)), case), real(subject(case), case))


@clause(
    "mask.padding-equals-absence",
    source="tutorial §3.1",
    kinds=BLOCKS,
    needs=[Need.PADDING, Need.ANY_LENGTH],
    claims=[36, 146, 148],
)
def test_a_padded_row_equals_the_short_row_alone(subject, case):
    """A row of a padded batch gives what it gives alone, with its padding cut out."""
    case = case.with_masks(case.padding)
    row = case.rows([case.sizes.batch - 1])
    keep = {stream: ~mask[0] for stream, mask in row.padding.items()}
    if "memory" in keep:
        keep["value"] = keep["memory"]
    short = Case({stream: x[:, keep[stream]] if stream in keep else x for stream, x in row.inputs.items()})
    if subject.causal and subject.kind == "attention" and "memory" in keep:
        # A built-in mask counts places, so only the padding's values can go, not its places.
        short = with_new_padding_values(row)
    output = subject(case)[-1]
    subject.assert_same(output[keep["x"]] if "x" in keep else output, subject(short)[0])


@clause(
    "mask.blocked-pairs-are-invisible",
    source="tutorial §3.2",
    kinds=ATTENTION,
    needs=[Need.PAIRS],
    claims=[34, 145, 153, 156],
)
def test_a_query_ignores_the_keys_that_its_mask_blocks(subject, case):
    """Changing the keys that are blocked for a query leaves that query's output as it was, in every row and head."""
    ((site, mask),) = case.pairs.items()
    stream, output = SITES[site][1], subject(case)
    for query, hidden in enumerate(mask):
        if site == "self":
            hidden = hidden & (torch.arange(len(hidden), device=hidden.device) != query)
        changed = case.redrawn(stream, hidden.expand(case.sizes.batch, -1))
        subject.assert_same(subject(changed)[:, query], output[:, query])


@clause("mask.the-future-is-invisible", source="tutorial §3.2", kinds=BLOCKS, needs=[Need.CAUSAL], claims=[55, 79, 158])
def test_earlier_outputs_ignore_later_inputs(subject, case):
    """Under a triangular mask, the output at a position does not depend on any later position."""
    length = case.sizes.length
    case = case.with_masks(pairs=None if subject.causal else {"self": future(length, length).to(subject.device)})
    output = subject(case)
    for start in {1, length - 1} - {0}:
        later = (torch.arange(length) >= start).expand(case.sizes.batch, -1)
        subject.assert_same(subject(case.redrawn("x", later))[:, :start], output[:, :start])


@clause(
    "mask.both-masks-hide-their-union",
    source="tutorial §3",
    kinds=ATTENTION,
    needs=[Need.PADDING, Need.PAIRS],
    claims=[144],
)
def test_the_two_masks_are_independent(subject, case):
    """A padding mask and a query-by-key mask together hide just what either hides."""
    ((site, pairs),), (padding,) = case.pairs.items(), case.padding.values()
    output = subject(case)
    for row in range(case.sizes.batch):
        alone = case.rows([row])
        union = subject(alone.with_masks(pairs={site: pairs | padding[row]}))
        subject.assert_same(subject.scored(union, alone)[0], output[row])


@clause("mask.float-equals-bool", source="tutorial §3.1, §3.2", kinds=BLOCKS, needs=[Need.CONTRACT], claims=[150, 154])
def test_minus_infinity_means_true(subject, case):
    """A float mask of 0 and -inf does what the boolean mask of False and True does."""
    with must_run("a call with float masks"):
        output = subject(case.map_masks(additive))
    subject.assert_same(output, subject(case))


@clause("mask.floats-are-added", source="tutorial §1.1", kinds=ATTENTION, needs=[Need.CONTRACT], claims=[35])
def test_a_float_mask_is_added_to_the_scaled_scores(subject, case):
    """Any float mask is added to the scores after they are scaled and before the softmax."""
    case = case.map_masks(lambda mask: case.noise(mask.double()))
    subject.assert_same(subject(case), subject.formula(case))


@clause(
    "mask.worked-example-padding",
    source="tutorial §3.1, figures",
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
    "mask.holds-against-any-score",
    source="tutorial §3.1",
    kinds=ATTENTION,
    needs=[Need.PADDING],
    claims=[34],
    note="mask.finite-fill",
)
def test_large_scores_do_not_break_through(subject, case):
    """A blocked key stays blocked however large the scores are, which a finite fill such as -1e4 cannot promise."""
    loud = with_new_padding_values(case.map_inputs(lambda x: x * 1e6), 1e6)
    again = with_new_padding_values(loud, -1e6)
    subject.assert_same(real(subject(again), case), real(subject(loud), case))


@clause(
    "mask.an-empty-row-stays-finite",
    source="torch.nn's layers",
    kinds=BLOCKS,
    needs=[Need.PADDING],
    note="mask.empty-row",
)
def test_a_fully_padded_row_does_no_harm(subject, case):
    """A row in which every key is padding gives finite outputs and gradients."""
    first = torch.arange(case.sizes.batch, device=subject.device)[:, None] == 0
    case = case.with_masks({stream: mask | first for stream, mask in case.padding.items()})
    assert subject.call(case).isfinite().all(), "the output is not finite"
    assert all(gradient.isfinite().all() for gradient in subject.gradients(case).values()), "a gradient is not finite"


@clause("mask.an-empty-row-attends-to-nothing", source="torch.nn's layers", kinds=ATTENTION, needs=[Need.CONTRACT])
def test_a_query_without_keys_returns_the_output_bias(subject, case):
    """A query whose keys are all blocked gives none of them any weight."""
    site = the_attention(subject).site
    output = subject(case.with_masks(pairs={site: torch.ones_like(case.pairs[site])}))
    subject.assert_same(output, subject.weights()["attention.out.bias"].expand_as(output))


@clause("mask.works-in-half-precision", source="torch.nn", kinds=ATTENTION, needs=[Need.CONTRACT])
def test_masking_does_not_overflow(subject, case):
    """Masks work in float16, whose range ends at 65504."""
    subject.module.half()
    with must_run("float16"):
        output = subject(case.to(torch.float16))
    assert output.isfinite().all(), "the output is not finite"

"""Masks: a blocked key gets no weight, and the other keys share all of it."""

import torch

from transformer_spec.core.case import SITES, Case, future
from transformer_spec.core.clause import ATTENTION, BLOCKS, MASK, Need, clause


def with_new_padding_values(case, times=1.0):
    for stream, mask in case.padding.items():
        case = case.redrawn(stream, mask, times)
    return case


def real(output, case):
    return output[~case.padding["x"]] if "x" in case.padding else output


@clause(
    "mask.padding-is-invisible",
    source="tutorial §3.1",
    why="Otherwise a sentence's result depends on what else was in its batch.",
    formula="weights[query, key] = 0 for every padded key",
    met_in="masks.py:merge_masks",
    kinds=BLOCKS + MASK,
    needs=[Need.PADDING],
    claims=[36, 55, 60, 82, 83, 87, 148, 150],
)
def test_padded_keys_never_reach_the_output(subject, case):
    """Whatever stands at a padded position, the output at the real positions is the same."""
    subject.assert_same(real(subject(with_new_padding_values(case)), case), real(subject(case), case))


@clause(
    "mask.padding-equals-absence",
    source="tutorial §3.1",
    why="Training sees padded batches and inference often single rows. They must be one function.",
    formula="f(padded x)[real positions] = f(x)",
    met_in="masks.py:merge_masks",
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
    why="A mask that is transposed, inverted or applied to one head looks right on square, symmetric examples.",
    formula="mask[query, key] = -inf gives weights[query, key] = 0",
    met_in="masks.py:merge_masks",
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


@clause(
    "mask.the-future-is-invisible",
    source="tutorial §3.2",
    why="A model that sees the next word learns to copy it: the loss is excellent, and generation is garbage.",
    formula="mask[query, key] = -inf for key > query",
    met_in="masks.py:get_upper_triangular",
    kinds=BLOCKS + MASK,
    needs=[Need.CAUSAL],
    claims=[55, 79, 158],
)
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
    why="A decoder needs both at once, and one often overwrites the other.",
    formula="mask = padding mask + pair mask",
    met_in="masks.py:merge_masks",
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


@clause(
    "mask.holds-against-any-score",
    source="tutorial §3.1",
    why="Scores grow during training, and a key leaks once they outgrow the fill.",
    formula="softmax(score - inf) = 0 for any finite score",
    met_in="masks.py:additive",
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
    why="The softmax of a row of -inf is NaN, and one NaN in a batch reaches every gradient.",
    formula="weights = 0 where all keys are blocked",
    met_in="attention.py:masked_softmax",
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

"""Dropout: where it falls, at what rate, and only in training."""

import torch

from transformer_spec.core.case import Sizes
from transformer_spec.core.clause import ATTENTION, BLOCKS, MODEL, POSITIONAL, Need, clause
from transformer_spec.core.compare import assert_same_distribution
from transformer_spec.spec.chosen import identity_weights, many_draws, require_formula


def assert_dropped(dropped, whole, rate):
    """Each entry is either zero or scaled up, and the share of zeros is the rate, within six standard errors."""
    kept = dropped != 0
    assert torch.allclose(dropped[kept], whole[kept] / (1 - rate)), "the survivors are not scaled by 1 / (1 - p)"
    share = 1 - kept.double().mean()
    assert abs(share - rate) < 6 * (rate * (1 - rate) / kept.numel()) ** 0.5, f"{share:.3f} was dropped, not {rate}"


@clause(
    "dropout.falls-on-the-attention-weights",
    source="tutorial §1.1",
    why="Dropping scores or features in their place regularises something else, and no eval test can see it.",
    formula="dropout(softmax(scores)) V",
    met_in="attention.py:attend",
    kinds=ATTENTION,
    needs=[Need.CONTRACT],
    claims=[37],
    slow=True,
)
def test_weights_are_dropped_after_the_softmax(subject, case):
    """In training, attention weights are dropped at the stated rate and the survivors are scaled by 1 / (1 - p)."""
    case = subject.case(case.seed, Sizes(4000, 5, 2)).unmasked()
    value = torch.zeros_like(case.inputs["value"])
    value[:, 0] = 1.0  # every feature of the output now shows the first key's weight
    case = case.with_inputs(value=value)
    with subject.loaded(identity_weights(subject, "v", "out")), torch.no_grad():
        whole = subject(case)
        with subject.training(case.seed):
            dropped = subject(case)
    assert_dropped(dropped[..., 0], whole[..., 0], subject.dropout)
    assert torch.equal(dropped[..., 0] == 0, dropped[..., 1] == 0), "features of one head were dropped separately"


@clause(
    "dropout.sites-in-a-layer",
    source="tutorial §1.2, §1.3",
    why="A missing or doubled site changes how the model trains and nothing in eval mode.",
    formula="x = norm(x + dropout(f(x)))",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=("encoder_layer", "decoder_layer"),
    needs=[Need.CONTRACT],
    claims=[48, 49, 77],
    slow=True,
)
def test_one_rate_drives_every_site(subject, case):
    """One rate drives dropout on the attention weights, after the activation, and on each sublayer's output."""
    require_formula(subject, case.unmasked())
    case = many_draws(subject, case.seed)
    with subject.training(case.seed), torch.no_grad():
        assert_same_distribution(subject(case), subject.formula(case, subject.dropout))


@clause(
    "dropout.follows-the-positional-sum",
    source="tutorial §1.4",
    why="Dropping the words alone would leave the positions louder in training than they are meant to be.",
    formula="dropout(x + PE)",
    met_in="positions.py:PositionalEncoding.forward",
    kinds=POSITIONAL,
    needs=[Need.CONTRACT],
    claims=[104],
    slow=True,
)
def test_words_and_positions_are_dropped_together(subject, case):
    """In training, dropout falls on the sum of the input and the table."""
    case = subject.case(case.seed, Sizes(1000, 5, 5))
    whole = subject(case)
    with subject.training(case.seed):
        assert_dropped(subject(case), whole, subject.dropout)


@clause(
    "dropout.returns-with-training",
    source="torch.nn",
    why="A rate that is overwritten in eval mode ends all dropout at the first validation.",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=BLOCKS + POSITIONAL + MODEL,
    needs=[Need.CONTRACT],
    slow=True,
)
def test_an_eval_call_does_not_switch_dropout_off_for_good(subject, case):
    """After a call in eval mode, training mode drops again, and differently each time."""
    subject(case)
    with subject.training(case.seed):
        subject.assert_differs(subject(case), subject(case))

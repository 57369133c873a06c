"""Positional encoding: each word gets sines and cosines of its place in the sentence."""

import torch

from transformer_spec.core.clause import POSITIONAL, Need, clause
from transformer_spec.spec.chosen import added


def assert_near(table, expected):
    """A table computed in float32 is off by up to one rounding of its angle, which grows with the position."""
    allowed = 2 * 2**-23 * (torch.arange(table.shape[-2])[:, None] + 3)
    assert ((table - expected).abs() <= allowed).all(), f"the table is off by {(table - expected).abs().max():.2g}"


@clause(
    "positions.formula",
    source="tutorial §1.4; Vaswani et al. §3.5",
    why="Trained weights fit one table. Another base, order or offset silently degrades them.",
    formula="PE(p, 2i) = sin(p / 10000^(2i/d)); PE(p, 2i + 1) = cos(p / 10000^(2i/d))",
    met_in="positions.py:sinusoids",
    kinds=POSITIONAL,
    needs=[Need.SINUSOID],
    claims=[94, 95, 97],
)
def test_the_table_is_sines_and_cosines(subject, case):
    """PE(p, 2i) = sin(p / 10000^(2i/d)) and PE(p, 2i+1) = cos(p / 10000^(2i/d)), at odd widths too."""
    assert_near(added(subject, case), subject.table(*case.x.shape[1:]))


@clause(
    "positions.follow-the-word",
    source="tutorial §1.4",
    why="A table sliced along the batch axis still broadcasts, and gives all words of a sentence one position.",
    formula="output[row, p] - input[row, p] = PE(p)",
    met_in="positions.py:PositionalEncoding.forward",
    kinds=POSITIONAL,
    slow=True,
)
def test_the_encoding_depends_on_the_place_and_not_on_the_row(subject, case):
    """Every row of a batch gets the same encoding, and each place in the sentence gets its own."""
    table = added(subject, case)
    subject.assert_same(table, table[:1].expand_as(table))
    assert len(table[0].unique(dim=0)) == case.sizes.length, "two places get the same encoding"


@clause(
    "positions.are-added-to-the-input",
    source="tutorial §1.4",
    why="The word must survive its position: a product or an overwrite loses it.",
    formula="output = input + PE",
    met_in="positions.py:PositionalEncoding.forward",
    kinds=POSITIONAL,
    claims=[97, 103],
)
def test_the_input_passes_unchanged(subject, case):
    """The output is the input plus a table that does not depend on it."""
    subject.assert_same(subject(case).cpu(), case.x.cpu() + added(subject, case))

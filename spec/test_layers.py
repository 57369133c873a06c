"""Layers and stacks: sublayers in series, each with a residual connection and a norm."""

import torch

from transformer_spec.core.clause import ATTENTION, DECODERS, ENCODERS, LAYERED, PARTS, Need, clause
from transformer_spec.core.design import within
from transformer_spec.core.formula import Norm
from transformer_spec.spec.chosen import quiet, require_formula, silent


@clause(
    "layer.formula",
    source="tutorial §1.2, §1.3; Vaswani et al. §3.1",
    why="A lost residual, norm or activation still trains in a shallow model, and fails in a deep one.",
    formula="x = norm(x + f(x)), or x = x + f(norm(x))",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=LAYERED + ATTENTION + PARTS,
    needs=[Need.ROLES],
    claims=[3, 39, 41, 42, 44, 45, 46, 47, 55, 60, 62, 66, 67, 68, 69, 70, 72, 79, 81, 82, 83, 87],
)
def test_sublayers_run_in_series(subject, case):
    """A layer is x = norm(x + f(x)) for self-attention, cross-attention and feed-forward; a stack chains its layers.

    Where the design puts the norm first, each step is x = x + f(norm(x)).
    """
    subject.assert_same(subject(case), subject.formula(case))


@clause(
    "layer.residual-carries-the-input",
    source="tutorial §1.2, §1.3",
    why="The residual is the path by which gradients reach the first layers.",
    formula="f = 0 gives norm(x), or x where the norm is first",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=LAYERED,
    needs=[Need.TORCH, Need.WRITABLE],
    claims=[44, 62, 72, 87],
)
def test_with_silent_sublayers_only_the_norms_remain(subject, case):
    """When every sublayer returns zero, the input passes through the norms of the main path and nothing else."""
    design, weights = subject.design, subject.weights()
    side = design.stages[-1].name.partition(".")[0]
    expected = case.x
    for name, form in design.forms.items():
        layer = name.rpartition(".")[0]
        if name.startswith(side) and isinstance(form, Norm) and (layer == side or not design.norm_first(layer)):
            expected = form(within(weights, name), expected)
    with subject.loaded(silent(subject)):
        subject.assert_same(subject(case), subject.scored(expected, case))


@clause(
    "norm.eps-is-inside-the-root",
    source="tutorial §1.2; Ba et al.",
    why="Another eps or variance is all but invisible on ordinary inputs, and breaks weights loaded from elsewhere.",
    formula="(x - mean) / sqrt(variance + eps) * gain + bias",
    met_in="encoder.py:TransformerEncoderLayer",
    kinds=LAYERED,
    needs=[Need.ROLES, Need.WRITABLE],
    claims=[53],
)
def test_norms_are_right_on_small_inputs(subject, case):
    """A norm divides by sqrt(variance + eps), with the population variance. On small inputs, any other eps shows."""
    weights, small = quiet(subject, case)
    with subject.loaded(weights | silent(subject)):  # the norms of the main path, whatever the sublayers do
        subject.assert_same(subject(small), subject.formula(small))
    require_formula(subject, case)
    with subject.loaded(weights):  # and the norms that show only through a sublayer
        subject.assert_same(subject(small), subject.formula(small))


@clause(
    "layer.order-is-invisible-without-positions",
    source="tutorial §1.4",
    why="A layer that sees order by itself mixes positions where it should not, often through a wrong axis.",
    formula="layer(P x) = P layer(x), for any permutation P",
    met_in="encoder.py:TransformerEncoderLayer.forward",
    kinds=ENCODERS + DECODERS,
    needs=[Need.UNORDERED],
    claims=[90],
)
def test_reordering_the_input_reorders_the_output(subject, case):
    """With no mask and no positional encoding, reordering the input reorders the output in the same way."""
    case = case.unmasked()
    subject.assert_same(subject(case.with_inputs(x=case.x.roll(1, 1))), subject(case).roll(1, 1))


@clause(
    "decoder.reads-all-of-its-memory",
    source="tutorial §1.3",
    why="A causal mask on cross-attention, or swapped arguments, hides part of the source from the translation.",
    formula="x = norm(x + attention(query=x, key=memory, value=memory))",
    met_in="decoder.py:TransformerDecoderLayer.forward",
    kinds=(*DECODERS, "transformer"),
    claims=[63, 69],
)
def test_the_first_target_sees_the_last_source(subject, case):
    """Even the first target position depends on the last source position, and on its own input."""
    case = case.unmasked()
    last = (torch.arange(case.sizes.memory_length) == case.sizes.memory_length - 1).expand(case.sizes.batch, -1)
    first = subject(case)[:, 0]
    subject.assert_differs(subject(case.redrawn("memory", last))[:, 0], first)
    subject.assert_differs(subject(case.redrawn("x"))[:, 0], first)

"""Under identical weights, the module is torch.nn's: in outputs and in gradients."""

from dataclasses import replace

from transformer_spec.core.clause import ATTENTION, BLOCKS, Need, clause
from transformer_spec.core.oracle import twin
from transformer_spec.core.weights import randomise

SOURCE = "torch.nn.MultiheadAttention, its layers and stacks, and torch.nn.Transformer"


@clause(
    "torch.same-outputs",
    source=SOURCE,
    why="torch.nn is a reference that was written independently, and weights can then move between the two.",
    formula="module(x) = torch_twin(x)",
    met_in="attention.py:MultiheadAttention",
    kinds=BLOCKS,
    needs=[Need.TORCH],
)
def test_torch_gives_the_same_outputs_with_our_weights(subject, case):
    """With the module's weights, torch.nn gives the same output, with masks and without."""
    reference = twin(subject, share=True)
    for masked in (case, case.unmasked()):
        subject.assert_same(subject(masked), reference(masked))


@clause(
    "torch.same-outputs-from-its-weights",
    source=SOURCE,
    why="A weight that is shared or ignored shows only when the weights come from the other side.",
    formula="module(x) = torch_twin(x), after loading the twin's weights",
    met_in="attention.py:MultiheadAttention",
    kinds=BLOCKS,
    needs=[Need.TORCH, Need.WRITABLE],
)
def test_we_give_the_same_outputs_with_torchs_weights(subject, case):
    """With torch.nn's weights, the module gives the same output."""
    reference = twin(subject)
    drawn = {role: weight.clone() for role, weight in reference.weights().items()}
    randomise(drawn.values(), case.seed + 1)
    reference.load(drawn)
    del drawn
    with subject.loaded(reference.weights()):
        subject.assert_same(subject(case), reference(case))


@clause(
    "torch.same-gradients",
    source=SOURCE,
    why="Equal outputs do not make equal training.",
    formula="d module / d w = d torch_twin / d w, for every weight and input w",
    met_in="attention.py:MultiheadAttention",
    kinds=BLOCKS,
    needs=[Need.TORCH],
)
def test_every_gradient_equals_torchs(subject, case):
    """The gradient of every input and every parameter equals torch.nn's."""
    subject.assert_same(subject.gradients(case), twin(subject, share=True).gradients(case))


@clause(
    "torch.same-self-attention",
    source=SOURCE,
    why="Both sides may take another path when one tensor is passed three times.",
    formula="module(x, x, x) = torch_twin(x, x, x)",
    met_in="attention.py:MultiheadAttention.forward",
    kinds=ATTENTION,
    needs=[Need.TORCH, Need.BARE, Need.MEMORY],
)
def test_self_attention_equals_torchs(subject, case):
    """With one tensor as query, key and value, the output equals torch.nn's."""
    case = subject.case(case.seed, replace(case.sizes, memory_length=case.sizes.length))
    case = case.with_inputs(**dict.fromkeys(case.inputs, case.x))
    subject.assert_same(subject(case), twin(subject)(case))

"""Under identical weights, the module is torch.nn's: in outputs and in gradients."""

from dataclasses import replace

from transformer_spec.core.clause import ATTENTION, BLOCKS, Need, clause
from transformer_spec.core.oracle import twin
from transformer_spec.core.weights import randomise

SOURCE = "torch.nn.MultiheadAttention, its layers and stacks, and torch.nn.Transformer"


@clause("torch.same-outputs", source=SOURCE, kinds=BLOCKS, needs=[Need.TORCH])
def test_torch_gives_the_same_outputs_with_our_weights(subject, case):
    """With the module's weights, torch.nn gives the same output, with masks and without."""
    reference = twin(subject, share=True)
    for masked in (case, case.unmasked()):
        subject.assert_same(subject(masked), reference(masked))


@clause("torch.same-outputs-from-its-weights", source=SOURCE, kinds=BLOCKS, needs=[Need.TORCH, Need.WRITABLE])
def test_we_give_the_same_outputs_with_torchs_weights(subject, case):
    """With torch.nn's weights, the module gives the same output."""
    reference = twin(subject)
    drawn = {role: weight.clone() for role, weight in reference.weights().items()}
    randomise(drawn.values(), case.seed + 1)
    reference.load(drawn)
    del drawn
    with subject.loaded(reference.weights()):
        subject.assert_same(subject(case), reference(case))


@clause("torch.same-gradients", source=SOURCE, kinds=BLOCKS, needs=[Need.TORCH])
def test_every_gradient_equals_torchs(subject, case):
    """The gradient of every input and every parameter equals torch.nn's."""
    subject.assert_same(subject.gradients(case), twin(subject, share=True).gradients(case))


@clause("torch.same-self-attention", source=SOURCE, kinds=ATTENTION, needs=[Need.TORCH, Need.BARE, Need.MEMORY])
def test_self_attention_equals_torchs(subject, case):
    """With one tensor as query, key and value, the output equals torch.nn's."""
    case = subject.case(case.seed, replace(case.sizes, memory_length=case.sizes.length))
    case = case.with_inputs(**dict.fromkeys(case.inputs, case.x))
    subject.assert_same(subject(case), twin(subject)(case))

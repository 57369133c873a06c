"""Under identical weights, the module is torch.nn's: in outputs, attention weights and gradients."""

import itertools
from dataclasses import replace

from transformer_spec.core.case import additive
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


@clause("torch.same-outputs-from-its-weights", source=SOURCE, kinds=BLOCKS, needs=[Need.TORCH])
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


@clause("torch.same-attention-weights", source=SOURCE, kinds=ATTENTION, needs=[Need.TORCH, Need.WEIGHTS])
def test_each_head_weighs_its_keys_as_torch_does(subject, case):
    """Each head's attention weights equal torch.nn's."""
    subject.assert_same(subject.attention_weights(case), twin(subject).attention_weights(case))


@clause("torch.same-self-attention", source=SOURCE, kinds=ATTENTION, needs=[Need.TORCH, Need.BARE, Need.MEMORY])
def test_self_attention_equals_torchs(subject, case):
    """With one tensor as query, key and value, the output equals torch.nn's."""
    case = subject.case(case.seed, replace(case.sizes, memory_length=case.sizes.length))
    case = case.with_inputs(**dict.fromkeys(case.inputs, case.x))
    subject.assert_same(subject(case), twin(subject)(case))


@clause(
    "torch.same-under-every-mask",
    source=SOURCE,
    kinds=("attention", "encoder_layer", "decoder_layer"),
    needs=[Need.TORCH, Need.CONTRACT],
    slow=True,
)
def test_every_combination_of_masks(subject, case):
    """Outputs and gradients equal torch.nn's with each mask absent, boolean or float, in every combination."""
    reference = twin(subject)
    forms = (None, lambda mask: mask, lambda mask: additive(mask) + case.noise(mask.double()))
    masks = case.padding | case.pairs
    for choice in itertools.product(forms, repeat=len(masks)):
        chosen = {name: form(mask) for (name, mask), form in zip(masks.items(), choice, strict=True) if form}
        masked = case.with_masks(
            *({n: chosen[n] for n in names if n in chosen} for names in (case.padding, case.pairs))
        )
        subject.assert_same(subject(masked), reference(masked))
        subject.assert_same(subject.gradients(masked), reference.gradients(masked))

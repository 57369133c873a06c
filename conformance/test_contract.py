"""The tutorial's blocks take torch.nn's masks and return its attention weights."""

import itertools

from transformer_spec.conformance.test_torch import SOURCE
from transformer_spec.core.case import additive
from transformer_spec.core.clause import ATTENTION, Need, clause
from transformer_spec.core.oracle import twin


@clause("torch.same-attention-weights", source=SOURCE, kinds=ATTENTION, needs=[Need.TORCH, Need.WEIGHTS])
def test_each_head_weighs_its_keys_as_torch_does(subject, case):
    """Each head's attention weights equal torch.nn's."""
    subject.assert_same(subject.attention_weights(case), twin(subject).attention_weights(case))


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

"""The paper's base model, not only toy sizes."""

from transformer_spec.core.clause import Need, clause
from transformer_spec.core.oracle import twin
from transformer_spec.spec.subjects import Shape


@clause(
    "torch.same-at-base-size",
    source="Vaswani et al. §3; torch.nn.Transformer",
    kinds=("transformer",),
    needs=[Need.TORCH],
    slow=True,
)
def test_the_base_model_equals_torchs(subject, case):
    """At width 512, with 8 heads and 6 + 6 layers, outputs and gradients equal nn.Transformer's."""
    reference = twin(subject, share=True)
    output, gradients = reference(case), reference.gradients(case)
    attentions = [module for module in subject.module.modules() if hasattr(module, "fused")]
    for fused in False, True:  # on one model, since building it takes as long as comparing it
        for attention in attentions:
            attention.fused = fused
        subject.assert_same(subject(case), output)
        subject.assert_same(subject.gradients(case), gradients)


test_the_base_model_equals_torchs.shape = Shape(heads=8, head_width=64, hidden=2048, depth=6)

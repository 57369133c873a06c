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
    subject.assert_same(subject(case), reference(case))
    for layer in range(6):  # all gradients at once would take 700 MB
        roles = [role for role in subject.slots if role.split(".")[1] in (str(layer), "final_norm")]
        subject.assert_same(subject.gradients(case, roles), reference.gradients(case, roles))


test_the_base_model_equals_torchs.shape = Shape(heads=8, head_width=64, hidden=2048, depth=6)

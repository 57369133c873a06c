"""In training and in lower precision, the module stays with torch.nn."""

import torch

from transformer_spec.core.clause import BLOCKS, Need, clause
from transformer_spec.core.compare import assert_same_distribution, worst
from transformer_spec.core.oracle import twin
from transformer_spec.spec.chosen import many_draws, must_run

NEEDS = [Need.TORCH, Need.CONTRACT]


@clause("torch.same-in-lower-precision", source="torch.nn", kinds=BLOCKS, needs=NEEDS, slow=True)
def test_rounding_errors_are_of_torchs_size(subject, case):
    """In float32, float16 and bfloat16 the error is at most 16 times torch.nn's own, or 16 times the type's epsilon.

    Gradients are compared only without ReLU, where a unit that rounds across zero makes them jump.
    """
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        subject.module.to(dtype).double()  # all three runs start from the same rounded numbers
        rounded, reference = case.to(dtype), twin(subject)
        measures = [type(subject).__call__] + [type(subject).gradients] * (subject.kind == "attention")
        truths = [measure(reference, rounded.to(torch.float64)) for measure in measures]
        subject.module.to(dtype)
        reference.module.to(dtype)
        for measure, truth in zip(measures, truths, strict=True):
            with must_run(dtype):
                ours = worst(measure(subject, rounded), truth)[1]
            allowed = 16 * max(worst(measure(reference, rounded), truth)[1], torch.finfo(dtype).eps)
            assert ours <= allowed, f"in {dtype} the error is {ours:.2g}; {allowed:.2g} is allowed"


@clause(
    "torch.same-dropout-statistics",
    source="torch.nn",
    kinds=("attention", "encoder_layer", "decoder_layer"),
    needs=NEEDS,
    slow=True,
)
def test_outputs_in_training_are_distributed_as_torchs(subject, case):
    """Over 4,000 draws in training mode, each output has the mean and spread that it has in torch.nn."""
    case, reference = many_draws(subject, case.seed), twin(subject)
    with subject.training(case.seed), reference.training(case.seed + 1), torch.no_grad():
        assert_same_distribution(subject(case), reference(case))


@clause("torch.same-after-training", source="torch.nn", kinds=("transformer",), needs=NEEDS, slow=True)
def test_thirty_optimiser_steps_in_lockstep(subject, case):
    """Through 30 steps of Adam on the same batches, the outputs stay equal to torch.nn's."""
    pair = subject, twin(subject)
    optimisers = [torch.optim.Adam(each.module.parameters(), lr=1e-3) for each in pair]
    start = subject(case).detach()
    for step in range(30):
        batch = subject.case(case.seed + step)
        outputs = [each(batch) for each in pair]
        subject.assert_same(*outputs)
        for output, optimiser in zip(outputs, optimisers, strict=True):
            optimiser.zero_grad()
            (output - batch.noise(output)).square().mean().backward()
            optimiser.step()
    subject.assert_same(*(each(case) for each in pair))
    subject.assert_differs(subject(case), start)

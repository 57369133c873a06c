"""The limits of the sampling loop's settings."""

import torch

from transformer_spec.core.clause import clause
from transformer_spec.impl.modern.sampling import sample
from transformer_spec.spec.doubles import assert_refuses


@clause(
    "errors.sampling-checks-its-settings",
    source="Holtzman et al., nucleus sampling; Keskar et al., CTRL",
    why="A nucleus of nothing leaves no word to draw, and a penalty below 1 rewards repetition.",
    met_in="modern/sampling.py:sample",
)
def test_sampling_refuses_settings_that_mean_nothing():
    """A `top_p` outside (0, 1] and a repetition penalty below 1 are refused."""
    for top_p, penalty in (0.0, 1.0), (-0.5, 1.0), (1.5, 2.0), (0.5, 0.5):
        message = f"top_p is {top_p} and the penalty {penalty}, expected 0 < top_p <= 1 <= penalty"
        assert_refuses(message, sample, None, torch.ones(1, 1, dtype=torch.long), 1, 4, None, top_p, penalty)

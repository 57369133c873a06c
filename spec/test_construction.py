"""A module must be built before any other clause can be tried on it."""

from functools import partial

import pytest

from transformer_spec import impl
from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import seeded


@pytest.fixture
def constructor():
    with seeded():
        yield partial(impl.Translator, 11, 13, 8, 2, 1, 12)


@clause(
    "build.runs",
    source="torch.nn.Module",
    why="A class that is never built keeps its misspelt name, or its missing `super().__init__()`, unseen.",
    met_in="translator.py:Translator",
)
def test_a_constructor_runs(constructor):
    """Given arguments that it is meant for, a constructor runs to its end."""
    try:
        constructor()
    except Exception as error:
        raise AssertionError(f"it raises {type(error).__name__}: {error}") from None

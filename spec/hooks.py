"""How pytest runs a clause on `impl`: once per kind and attention path, with Hypothesis drawing sizes and values."""

import functools

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from transformer_spec import impl as tutorial
from transformer_spec.core.case import SIDES, Sizes
from transformer_spec.spec.subjects import PATHS, Shape, build

__all__ = ["impl", "pytest_generate_tests", "pytest_pyfunc_call"]

settings.register_profile(
    "spec", max_examples=8, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("spec")


# Below width 4 a norm all but forgets its input, and nothing can be told apart.
shapes = st.builds(Shape, st.integers(1, 4), st.integers(1, 7), st.integers(6, 20), st.integers(1, 3)).filter(
    lambda shape: shape.width >= 4
)
sizes = st.builds(Sizes, st.integers(1, 4), st.integers(1, 6), st.integers(1, 7))
sides = st.lists(st.sampled_from(SIDES), min_size=1, max_size=3).map(tuple)


example = functools.cache(build)


@pytest.fixture(scope="session")
def impl():
    return tutorial


def pytest_generate_tests(metafunc):
    clause = getattr(metafunc.function, "clause", None)
    if clause and clause.kinds:
        runs = {
            kind + path: ((kind, options), None)
            for kind in clause.kinds
            for path, options in PATHS.items()
            if not (options and kind == "positional") and not example(kind).lacks(clause)
        }
        metafunc.parametrize("subject, case", runs.values(), ids=runs)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    clause = getattr(pyfuncitem.function, "clause", None)
    if not (clause and clause.kinds):
        return None
    kind, options = pyfuncitem.funcargs["subject"]
    device = pyfuncitem.config.getoption("device", "cpu")

    def run(shape, sizes, sides, seed):
        subject = build(kind, shape, sizes, seed, device=device, **options)
        subject.sides = sides
        clause.function(subject, subject.case(seed))

    run(getattr(clause.function, "shape", Shape()), Sizes(), SIDES, 0)
    if not clause.slow:
        given(shapes, sizes, sides, st.integers(0, 2**20))(run)()
    return True

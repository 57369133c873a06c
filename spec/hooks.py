"""How pytest runs a clause on `impl`: once per kind and attention path, with Hypothesis drawing sizes and values."""

import functools
import gc
from contextlib import contextmanager
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from transformer_spec import impl as tutorial
from transformer_spec.core.case import SIDES, Sizes
from transformer_spec.spec.subjects import PATHS, Shape, build

__all__ = ["impl", "pytest_collection_finish", "pytest_generate_tests", "pytest_pyfunc_call"]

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
idle = {}  # by the arguments of `build`: a subject, its tensors, and their first values


@contextmanager
def lent(*arguments, **options):
    """Building takes longer than most clauses do, so a subject that passed with its weights intact serves again."""
    key = *arguments, *options.items()
    if key not in idle:
        subject = build(*arguments, **options)
        tensors = [*subject.module.parameters(), *subject.module.buffers()]
        idle[key] = subject, tensors, [tensor.detach().clone() for tensor in tensors]
    subject, tensors, first = entry = idle.pop(key)
    yield subject
    if all(now.dtype == then.dtype and now.equal(then) for now, then in zip(tensors, first, strict=True)):
        idle[key] = entry


@pytest.fixture(scope="session")
def impl():
    return tutorial


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch


def pytest_generate_tests(metafunc):
    clause = getattr(metafunc.function, "clause", None)
    if clause and clause.kinds:
        kinds = (*clause.kinds, "translator") if "model" in clause.kinds else clause.kinds
        runs = {
            kind + path: ((kind, options), None)
            for kind in kinds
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
        with lent(kind, shape, sizes, seed, device=device, **options) as subject:
            subject = replace(subject, sides=tuple(side for side in sides if side in subject.sides) or subject.sides)
            clause.function(subject, subject.case(seed))

    run(getattr(clause.function, "shape", Shape()), Sizes(), SIDES, 0)
    if not clause.slow:
        given(shapes, sizes, sides, st.integers(0, 2**20))(run)()
    return True

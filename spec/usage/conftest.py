"""pytest shows these clauses on the caches, loops and losses of `impl`."""

import pytest

from transformer_spec.core.clause import NotRun
from transformer_spec.laws.usage.cache_faults import cache_of
from transformer_spec.laws.usage.loop_reading import find_generation
from transformer_spec.laws.usage.loop_search import loops_of
from transformer_spec.laws.usage.loss import find_loss
from transformer_spec.laws.usage.loss_reading import Scored
from transformer_spec.laws.usage.sampling import plain_draw
from transformer_spec.spec.usage.subjects import borrowed_as


@pytest.fixture(scope="module", params=["translator", "modern"])
def cache(request):
    with borrowed_as(request.param) as (passes, _):
        yield cache_of(passes)


@pytest.fixture(scope="module", params=["translator", "modern", "modern-sampled", "modern-beams"])
def loop(request):
    with borrowed_as(request.param) as (passes, hints):
        yield find_generation(passes, *loops_of(passes, hints).popitem())


@pytest.fixture(scope="module", params=["modern", "modern-sampled"])
def plain(request):
    with borrowed_as(request.param) as (passes, hints):
        yield plain_draw(find_generation(passes, *loops_of(passes, hints).popitem()))


@pytest.fixture(scope="module", params=["translator", "modern"])
def scored(request):
    with borrowed_as(request.param) as (passes, hints):
        yield Scored(find_loss(passes), hints)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotRun as excuse:
        pytest.skip(f"not run: {excuse}")

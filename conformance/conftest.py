import pytest

from transformer_spec.spec import hooks
from transformer_spec.spec.hooks import *  # noqa: F403
from transformer_spec.spec.subjects import build


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A subject of a clause's own size is built for that run alone. Kept for reuse, the base model takes 1.4 GB."""
    if not hasattr(pyfuncitem.function, "shape"):
        return hooks.pytest_pyfunc_call(pyfuncitem)
    kind, options = pyfuncitem.funcargs["subject"]
    subject = build(kind, pyfuncitem.function.shape, device=pyfuncitem.config.getoption("device", "cpu"), **options)
    pyfuncitem.function(subject, subject.case())
    return True

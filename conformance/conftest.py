from dataclasses import replace

import pytest

from transformer_spec.spec import hooks
from transformer_spec.spec.examples import USUAL
from transformer_spec.spec.hooks import *  # noqa: F403


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A subject of a clause's own size is built for that run alone. Kept for reuse, the base model takes 1.4 GB."""
    if not hasattr(pyfuncitem.function, "shape"):
        return hooks.pytest_pyfunc_call(pyfuncitem)
    example = replace(USUAL, shape=pyfuncitem.function.shape)
    subject = example.subject(pyfuncitem.funcargs["subject"], pyfuncitem.config.getoption("device", "cpu"))
    pyfuncitem.function(subject, subject.case())
    return True

"""As in spec/, except that a clause with a `shape` of its own gets one subject, built for that run alone."""

from dataclasses import replace

import pytest

from transformer_spec.spec import hooks
from transformer_spec.spec.examples import USUAL
from transformer_spec.spec.hooks import *  # noqa: F403
from transformer_spec.spec.subjects import SUBJECTS


def pytest_generate_tests(metafunc):
    if not hasattr(metafunc.function, "shape"):
        return hooks.pytest_generate_tests(metafunc)
    (kind,) = metafunc.function.clause.kinds
    return metafunc.parametrize("subject, case", [(SUBJECTS[kind], None)], ids=[kind])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not hasattr(pyfuncitem.function, "shape"):
        return hooks.pytest_pyfunc_call(pyfuncitem)
    example = replace(USUAL, shape=pyfuncitem.function.shape)
    subject = example.subject(pyfuncitem.funcargs["subject"], pyfuncitem.config.getoption("device", "cpu"))
    pyfuncitem.function(subject, subject.case())
    return True

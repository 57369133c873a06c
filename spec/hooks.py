"""How pytest runs a clause: on each subject that suits it, in the explicit examples and the drawn ones.

The subjects are the tutorial's, and any that the clause's file names in a dictionary of its own:

    SUBJECTS = {"llama": build_llama}  # build_llama(shape, sizes, seed) returns a Subject

A subject suits a clause if it is of one of its kinds and meets its needs. Building one is what costs, so Hypothesis
draws for each subject, and all its clauses share those draws.
"""

import functools
import gc
from contextlib import contextmanager
from dataclasses import replace

import pytest

from transformer_spec import impl as tutorial
from transformer_spec.core.clause import NotRun
from transformer_spec.spec.examples import DRAWN, EXAMPLES, USUAL, drawn, for_all
from transformer_spec.spec.subjects import SUBJECTS

__all__ = ["impl", "pytest_collection_finish", "pytest_generate_tests", "pytest_itemcollected", "pytest_pyfunc_call"]

idle = {}  # by builder and example: a subject, its case, the tensors of both, and their first values


@pytest.fixture(scope="session")
def impl():
    return tutorial


def pytest_itemcollected(item):
    if clause := getattr(getattr(item, "function", None), "clause", None):
        item.extra_keyword_matches.add(clause.id)  # for `-k attention.scale`


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch


def pytest_generate_tests(metafunc):
    clause = getattr(metafunc.function, "clause", None)
    if clause and clause.kinds:
        builders = SUBJECTS | getattr(metafunc.module, "SUBJECTS", {})
        runs = {name: (builder, None) for name, builder in builders.items() if suits(sample(builder), clause)}
        metafunc.parametrize("subject, case", runs.values(), ids=runs)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    clause = getattr(pyfuncitem.function, "clause", None)
    if not (clause and clause.kinds):
        return None
    builder, device = pyfuncitem.funcargs["subject"], pyfuncitem.config.getoption("device", "cpu")
    name, excuses = pyfuncitem.callspec.id, []

    def holds(example):
        try:
            with lent(builder, example, device) as (subject, case):
                clause.function(subject, case)
        except NotRun as excuse:
            excuses.append(excuse)

    examples = [USUAL] if clause.slow else [*EXAMPLES, *drawn(name)]
    for example in examples:
        try:
            holds(example)
        except Exception as error:
            error.add_note(f"Falsifying example: {example}")
            failure = error
        else:
            continue
        if example not in EXAMPLES:  # Hypothesis comes to it again, shrinks it and prints the result
            for_all(name, example=DRAWN)(holds)()
        raise failure
    if len(excuses) == len(examples):
        pytest.skip(f"not run: {excuses[0]}")
    return True


@functools.cache
def sample(builder):
    return USUAL.subject(builder)


def suits(subject, clause):
    return subject.kind in clause.kinds and not subject.lacks(clause)


@contextmanager
def lent(builder, example, device):
    """Building takes longer than most clauses do, so a subject and case that passed and are intact serve again."""
    key = builder, example
    if key not in idle:
        subject = example.subject(builder, device)
        case = subject.case(example.seed)
        tensors = [*subject.module.parameters(), *subject.module.buffers()]
        tensors += [*case.inputs.values(), *case.padding.values(), *case.pairs.values()]
        idle[key] = subject, case, tensors, [tensor.detach().clone() for tensor in tensors]
    subject, case, tensors, first = entry = idle.pop(key)
    yield replace(subject), case
    if all(now.dtype == then.dtype and now.equal(then) for now, then in zip(tensors, first, strict=True)):
        idle[key] = entry

"""Run a clause on an entry, with no pytest in between."""

import contextlib
import functools
import importlib
import inspect
import io
import pkgutil

import pytest

from transformer_spec import conformance, spec
from transformer_spec.core.clause import clauses_in
from transformer_spec.spec.subjects import build

# Where a fault of one kind also shows, for clauses that do not take that kind itself.
HOSTS = {
    "attention": ("encoder_layer", "decoder_layer", "transformer", "model"),
    "encoder_layer": ("decoder_layer", "transformer", "model"),
    "decoder_layer": ("transformer", "model"),
    "encoder": ("transformer", "model"),
    "decoder": ("transformer", "model"),
    "positional": ("model",),
    "model": (),
}


@functools.cache
def clauses():
    """Every clause of spec/ and conformance/, by id."""
    files = [
        importlib.import_module(f"{package.__name__}.{file.name}")
        for package in (spec, conformance)
        for file in pkgutil.iter_modules(package.__path__)
        if file.name.startswith("test_")
    ]
    return {clause.id: clause for file in files for clause in clauses_in(file)}


@functools.cache
def kinds_of(clause):
    """The kinds of `impl` subject that the clause runs on."""
    return [kind for kind in clause.kinds if not build(kind).lacks(clause)]


def kind_for(entry, clause):
    """The smallest kind that the clause takes and that holds the entry's change, or None."""
    return next((kind for kind in (entry.kind, *HOSTS.get(entry.kind, ())) if kind in kinds_of(clause)), None)


def run(clause, entry, kind=None, seed=0):
    if clause.kinds:
        subject = entry.subject(kind or kind_for(entry, clause), seed)
        clause.function(subject, subject.case(seed))
        return
    assert list(inspect.signature(clause.function).parameters) == ["impl"], f"{clause.id} takes more than `impl`"
    with contextlib.redirect_stdout(io.StringIO()):
        clause.function(entry.package)


def outcome(clause, entry):
    """One of "caught" (by an assertion), "crashed", "passed" and "not run"."""
    if clause.kinds and not kind_for(entry, clause):
        return "not run"
    try:
        run(clause, entry)
    except (AssertionError, pytest.fail.Exception):
        return "caught"
    except Exception:
        return "crashed"
    return "passed"

"""Run a clause on an entry, with no pytest in between."""

import contextlib
import functools
import importlib
import io
import pkgutil

import pytest
from hypothesis import HealthCheck, Phase, settings

from transformer_spec import conformance, impl, spec
from transformer_spec.core.clause import clauses_in
from transformer_spec.spec.subjects import build

FAILURES = AssertionError, pytest.fail.Exception
TRANSLATOR = "Translator", "Cache", "greedy_decode", "translation_loss"
TRANSLATOR_TOPICS = "translator.", "cache.", "decoding.", "loss."

# Where a change of one kind also shows, for clauses that do not take that kind itself.
HOSTS = {
    "attention": ("encoder_layer", "decoder_layer", "transformer", "model"),
    "encoder_layer": ("decoder_layer", "transformer", "model"),
    "decoder_layer": ("transformer", "model"),
    "encoder": ("decoder", "transformer", "model"),
    "decoder": ("transformer", "model"),
    "positional": ("model",),
}


@contextlib.contextmanager
def unshrunk():
    """Properties that are defined inside keep these settings: repeatable, and no search for the smallest failure."""
    settings.register_profile("outside", settings.default)
    fixed = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("catalogue", max_examples=8, phases=[Phase.explicit, Phase.generate], **fixed)
    settings.load_profile("catalogue")
    try:
        yield
    finally:
        settings.load_profile("outside")


@functools.cache
def clauses():
    """Every clause of spec/ and conformance/ by id, but for the quirks, which run none of our code."""
    with unshrunk():
        files = [
            importlib.import_module(f"{package.__name__}.{file.name}")
            for package in (spec, conformance)
            for file in pkgutil.iter_modules(package.__path__)
            if file.name.startswith("test_")
        ]
    return {clause.id: clause for file in files for clause in clauses_in(file) if not clause.id.startswith("quirk.")}


@functools.cache
def kinds_of(clause):
    """The kinds of `impl` subject that the clause runs on."""
    kinds = (*clause.kinds, "translator") if "model" in clause.kinds else clause.kinds
    return [kind for kind in kinds if not build(kind).lacks(clause)]


def kind_for(entry, clause):
    """The smallest kind that the clause takes and that holds the entry's change, or None."""
    hosts = ["translator"] if in_translator(entry) else [entry.kind, *HOSTS.get(entry.kind, ())]
    return next((kind for kind in hosts if kind in kinds_of(clause)), None)


def in_translator(entry):
    return any(getattr(entry.package, name) is not getattr(impl, name) for name in TRANSLATOR)


def reaches(clause, entry):
    """Whether the clause runs any code that the entry changes. The translator keeps `impl`'s own blocks."""
    if clause.kinds:
        return kind_for(entry, clause) is not None
    return clause.id.startswith(TRANSLATOR_TOPICS) == in_translator(entry)


def run(clause, entry, kind=None):
    if clause.kinds:
        subject = entry.subject(kind or kind_for(entry, clause))
        clause.function(subject, subject.case())
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            clause.function(entry.package)


def catches(clause, entry):
    """Whether the clause fails by an assertion. A crash does not count."""
    try:
        run(clause, entry)
    except FAILURES:
        return True
    except Exception:
        return False
    return False

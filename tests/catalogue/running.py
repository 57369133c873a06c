"""Run a clause on an entry, with no pytest in between."""

import contextlib
import functools
import io
import re

import pytest

from transformer_spec import impl
from transformer_spec.core.clause import clauses_in
from transformer_spec.judging.clauses import clause_files
from transformer_spec.spec.subjects import SUBJECTS, build
from tutorial import test_edges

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


@functools.cache
def clauses():
    """By id, the clauses that run the tutorial's code. The quirks run only torch's, and others bring their own."""
    others = "modern|usage|precision|quirks|declared|doubts|modes|spec.training|kernels|construction|families"
    files = [file for file in clause_files(everything=True) if not re.search(others, file.__name__)]
    return {clause.id: clause for file in (*files, test_edges) for clause in clauses_in(file)}


@functools.cache
def kinds_of(clause):
    """The kinds of `impl` subject that the clause runs on."""
    kinds = (*clause.kinds, "translator") if "model" in clause.kinds else clause.kinds
    return [kind for kind in kinds if kind in SUBJECTS and not build(kind).lacks(clause)]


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

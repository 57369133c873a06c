"""The clauses, the tutorial's claims and the pages about them stay in step."""

import importlib
import re
from collections import Counter
from operator import attrgetter

import pytest

from tools.specification import CLAIMS, PAGE, all_clauses, errata, homes, render
from transformer_spec.commands.explain import explain, listing
from transformer_spec.core.clause import Need
from transformer_spec.judging.clauses import clause_files, clauses

NUMBERS = list(range(1, 159))


def test_every_test_in_spec_and_conformance_is_a_clause():
    tests = {
        f"{module.__name__}.{name}": value
        for module in clause_files(everything=True)
        for name, value in vars(module).items()
        if name.startswith(("test", "Test"))
    }
    assert tests
    assert [name for name, test in tests.items() if not hasattr(test, "clause")] == []


def test_every_clause_has_an_id_of_its_own_and_a_source():
    found = all_clauses()
    assert [id for id, count in Counter(clause.id for clause in found).items() if count > 1] == []
    assert [clause.id for clause in found if not re.fullmatch(r"[a-z0-9-]+\.[a-z0-9.-]+", clause.id)] == []
    assert [clause.id for clause in found if not clause.source.strip()] == []


def test_a_clause_for_any_module_says_why_it_matters_and_where_it_is_met():
    assert [clause.id for clause in clauses() if not (clause.why and clause.met_in)] == []


def test_a_clause_for_any_module_needs_nothing_that_only_our_own_code_can_offer():
    assert [clause.id for clause in clauses() if clause.needs & {Need.CONTRACT, Need.WEIGHTS}] == []


@pytest.mark.parametrize("place", sorted({clause.met_in for clause in all_clauses()} - {""}))
def test_the_place_that_meets_a_clause_exists(place):
    file, name = place.split(".py:")
    module = importlib.import_module(f"transformer_spec.impl.{file.replace('/', '.')}")
    assert attrgetter(name)(module).__module__ == module.__name__


def test_explain_gives_the_reason_the_formula_and_the_place():
    clause = next(clause for clause in clauses() if clause.id == "attention.scale")
    text = explain(clause.id, 400).plain
    assert clause.why in text and clause.formula in text and "impl/attention.py:attend" in text
    assert "<...>" not in listing(400).plain


def test_the_list_has_every_claim_once():
    assert CLAIMS["version"] == 1
    assert [int(number) for claims in CLAIMS["sections"].values() for number in claims] == NUMBERS


def test_every_claim_is_in_a_clause_or_an_erratum_or_is_not_checkable():
    found = homes(all_clauses())
    assert [number for number in NUMBERS if number not in found] == []
    assert [number for number in found if number not in NUMBERS] == []
    assert [number for number in CLAIMS["not_checkable"] if len(found[int(number)]) > 1] == []


def test_every_erratum_cites_clauses_that_exist():
    ids = {clause.id for clause in all_clauses()}
    assert list(errata()) == [f"E{number}" for number in range(1, 21)]
    assert [name for name, (_, cited) in errata().items() if not (cited and set(cited) <= ids)] == []


def test_the_published_specification_is_up_to_date():
    fresh = PAGE.read_text(encoding="utf-8") == render(all_clauses())
    assert fresh, "docs/specification.md is stale. Run `nox -s docs`, and check in the diff that no clause was lost."

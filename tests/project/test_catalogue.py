"""The clauses catch every fault of the catalogue, and accept its correct code."""

import itertools

import pytest
import torch

from catalogue import BASE, FAULTS, REWRITES, combine, rivals
from catalogue.running import FAILURES, catches, clauses, kind_for, kinds_of, reaches, run

pytestmark = pytest.mark.no_cover  # these run the clauses, not the harness, and measuring would only slow them

BY_NAME = {entry.name: entry for entry in FAULTS + REWRITES}
NAMED = {entry.clause for entry in FAULTS}


def test_the_catalogue_is_whole():
    assert len(BY_NAME) == len(FAULTS) + len(REWRITES), "two entries have the same name"
    assert len(FAULTS) >= 200 and len(REWRITES) >= 14
    assert {entry.tag for entry in FAULTS} == {"intrinsic", "contract"}


@pytest.mark.parametrize("entry", FAULTS, ids=repr)
def test_a_fault_fails_an_assertion_of_its_clause(entry):
    clause = clauses()[entry.clause]
    assert reaches(clause, entry)
    with pytest.raises(FAILURES):
        run(clause, entry)


@pytest.mark.parametrize("id", [id for id in clauses() if id not in NAMED])
def test_a_clause_that_no_fault_names_still_catches_one(id):
    clause = clauses()[id]
    likeliest_first = sorted(FAULTS, key=lambda entry: bool(entry.kind) != bool(clause.kinds))
    assert any(reaches(clause, entry) and catches(clause, entry) for entry in likeliest_first)


@pytest.mark.parametrize("id", [id for id, clause in clauses().items() if kinds_of(clause) or reaches(clause, BASE)])
def test_the_model_without_a_fault_passes(id):
    clause = clauses()[id]
    for kind in kinds_of(clause) or [None]:
        run(clause, BASE, kind)


@pytest.mark.parametrize("entry", REWRITES, ids=repr)
def test_a_rewrite_passes_the_clauses_on_subjects(entry):
    """All those of its own kind, and the quick ones of the larger kinds that hold it."""
    for clause in clauses().values():
        kind = kind_for(entry, clause)
        if kind == entry.kind or (kind and not clause.slow):
            run(clause, entry, kind)


def test_a_module_is_fresh_and_holds_the_weights_of_its_subject():
    for entry in (entry for entry in BY_NAME.values() if entry.kind):
        module = entry.module()
        assert module is not entry.module()
        assert module.state_dict().keys() == entry.subject().module.state_dict().keys(), entry
    with pytest.raises(ValueError, match="triangle-one-late has no module"):
        BY_NAME["triangle-one-late"].module()


def test_faults_in_different_steps_add_up():
    parts = [BY_NAME[name] for name in ("scale-missing", "norm-sample-variance", "activation-missing")]
    for first, second in itertools.combinations(parts, 2):
        both = combine(first, second)
        outputs = [subject(subject.case()) for subject in (each.subject(both.kind) for each in (first, second, both))]
        assert both.kind == "encoder_layer"
        assert not any(torch.allclose(*pair) for pair in itertools.combinations(outputs, 2))


def test_faults_in_the_same_step_do_not_combine():
    assert combine(BY_NAME["scale-missing"], BY_NAME["scale-multiplied"]) is None
    assert combine(BY_NAME["padding-not-passed"], BY_NAME["causal-mask-one-late"]) is None


def test_the_allclose_rival_sees_what_it_should():
    def verdicts(name):
        return [rivals.allclose(BY_NAME[name], masked) for masked in (False, True)]

    assert verdicts("fused-projections") == verdicts("norms-swapped") == [False, False]
    assert verdicts("mask-fill-thrown-away") == [False, True]
    assert verdicts("scale-missing") == [True, True]


def test_the_translation_rival_sees_a_model_that_cannot_stop():
    assert rivals.two_translations(BY_NAME["targets-without-eos"])

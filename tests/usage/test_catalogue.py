"""Each seeded fault gets its own cause and fails a clause, and each sound module passes whatever it offers."""

import functools
import linecache

import pytest

from transformer_spec.core.causes import one_per_cause
from transformer_spec.judging.causes import all_causes
from transformer_spec.judging.clauses import usage_clauses
from usage.catalogue import FAULTS, SOUND

ENTRIES = SOUND | FAULTS


@functools.cache
def examined(name):
    return ENTRIES[name].examined()


def failing(name):
    return [id for id, (status, _) in examined(name)[0].outcomes.items() if status == "failed"]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_module_is_exercised_and_passes(name):
    _, evidence = examined(name)
    assert not evidence.findings and not failing(name)
    assert any(SOUND[name].expected in phrase for phrase in evidence.phrases), evidence
    assert not evidence.not_exercised


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_gets_its_own_cause_and_fails_a_clause(name):
    findings = one_per_cause(examined(name)[1].findings)
    assert [finding.id for finding in findings] == [FAULTS[name].expected]
    assert findings[0].clause in failing(name)
    assert "tests/usage" in findings[0].places[0].file.replace("\\", "/")


@pytest.mark.parametrize("name", [name for name in FAULTS if "positions restart" in name])
def test_wrong_positions_are_shown_at_the_line_that_counts_them(name):
    place = examined(name)[1].findings[0].places[0]
    assert "arange" in linecache.getline(place.file, place.line)


def test_every_clause_catches_a_fault():
    assert {id for name in FAULTS for id in failing(name)} == usage_clauses().keys()


def test_every_cause_has_a_fault():
    causes = {id for id in all_causes() if id.startswith(("cache.", "generation.", "sampling.", "loss."))}
    assert causes == {entry.expected for entry in FAULTS.values()}

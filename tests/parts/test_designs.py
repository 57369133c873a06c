"""check() on the catalogue of today's designs. Where a part shows all there is to see, it is checked alone."""

import pytest
from modern import FAULTS, SOUND
from modern.causes import CAUSE_OF, IN_THE_MODEL, KNOWN_SLIPS, PASS_AS_DESIGNS, UNCHECKED

from tools.pairs import faults_in
from transformer_spec import check

BY_NAME = {entry.name: entry for entry in SOUND + FAULTS}


def checked(entry):
    model = entry.module()
    return check(model if entry.name in IN_THE_MODEL else model.get_submodule(entry.path))


def test_every_fault_has_an_expected_cause_or_a_stated_reason():
    assert {entry.name for entry in FAULTS} <= {*CAUSE_OF, *UNCHECKED, *PASS_AS_DESIGNS}
    assert len(CAUSE_OF) >= 50


@pytest.mark.parametrize("entry", [entry for entry in SOUND if entry.name not in {*KNOWN_SLIPS, *UNCHECKED}], ids=repr)
def test_a_design_equals_its_formula(entry):
    report = checked(entry)
    assert report, report
    assert next(each.status for each in report.clauses if each.id == "layer.formula") == "passed"


@pytest.mark.parametrize("name", CAUSE_OF | KNOWN_SLIPS)
def test_a_fault_gets_its_cause_and_a_place(name):
    report = checked(BY_NAME[name])
    assert faults_in(report) == {(CAUSE_OF | KNOWN_SLIPS)[name]}, report
    assert report.findings[0].evidence


@pytest.mark.parametrize("name", sorted(UNCHECKED))
def test_what_has_no_formula_is_not_passed(name):
    assert checked(BY_NAME[name]).verdict == "unchecked"


def test_the_report_reads_as_a_model_card():
    reading = check(BY_NAME["window-wide"].module()).reading
    card = ["2 layers", "RMSNorm, pre", "6 heads of 16 share 2 keys", "rotary in halves, base 10,000"]
    assert reading[reading.index("2 layers") :][:4] == card
    assert {"a window of 40", "SwiGLU"} <= {*reading}

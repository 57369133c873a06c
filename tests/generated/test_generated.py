"""A sound Transformer never deviates, and one with a fault never passes. `nox -s generated` tries thousands."""

from generated.plans import faulty_plans, sound_plans
from generated.source import build
from hypothesis import HealthCheck, given, settings

from transformer_spec import check

FEW = settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


@FEW
@given(sound_plans())
def test_a_sound_one_never_deviates(plan):
    report = check(build(plan))
    assert report.verdict != "deviates", report


@FEW
@given(faulty_plans())
def test_one_with_a_fault_never_passes(plan):
    report = check(build(plan))
    assert not report, report
    assert all(finding.clause for finding in report.findings if finding.severity == "fault")

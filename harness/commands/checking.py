"""The half of `transformer-spec check` that stays clear of the user's code, and of torch."""

from ..reports.data import Data, failure
from .isolation import Stopped, isolated

JOB = f"{__package__}.worker:check"


def check_target(target: str, hints: Data, timeout: float) -> list[Data]:
    """A report on each of the target's modules. When one stops the worker, a new worker takes the rest."""
    targets, reports = [target], list[Data]()
    while len(reports) < len(targets):
        try:
            for message in isolated(JOB, target, hints, len(reports), timeout=timeout):
                if "targets" in message:
                    targets = message["targets"]
                else:
                    reports.append(message)
        except Stopped as error:
            reports += [failure(name, str(error)) for name in targets[len(reports) :][:1]]
    # A feed-forward is no Transformer, but its file is not unchecked for that if a layer around it was judged.
    owners = {part: report["name"] for report in reversed(reports) for part in report.pop("parts", [])}
    for name, report in zip(targets, reports, strict=False):
        owner = owners.get(name.rpartition(":")[2]) if report.pop("helper", False) else None
        report.update(target=name, built_as=report.get("built_as"), part_of=owner, error=report.get("error"))
    return reports

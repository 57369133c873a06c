"""Many generated Transformers, half of them with one fault: `python -m generated.long_run [COUNT] [SEED]`."""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from generated.plans import Plan, faulty_plans, sound_plans
from generated.source import build
from hypothesis import HealthCheck, Phase, given, seed, settings

from transformer_spec import check
from transformer_spec.reports.data import ACCEPTED
from transformer_spec.targets.isolation import cores

LEAST_ACCEPTED = 0.9  # of the sound ones, so that `unchecked` is no way out


def drawn(strategy, count, number):
    plans = []

    @seed(number)
    @settings(max_examples=count, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategy)
    def note(plan):
        plans.append(plan)

    note()
    return plans


def outcome(plan):
    report = check(build(plan))
    return report.verdict, [f"{each.id}: {each.summary}" for each in report.findings if each.severity != "variant"]


def is_wrong(plan, verdict):
    return verdict in ACCEPTED if plan.fault else verdict == "deviates"


def main(count=2000, number=0):
    plans = drawn(sound_plans(), count // 2, number) + drawn(faulty_plans(), count // 2, number + 1)
    tally, usual = Counter(), vars(Plan()).items()
    with ProcessPoolExecutor(cores()) as pool:
        for plan, (verdict, findings) in zip(plans, pool.map(outcome, plans), strict=True):
            tally["faulty" if plan.fault else "sound", "accepted" if verdict in ACCEPTED else verdict] += 1
            if is_wrong(plan, verdict) or (verdict == "unchecked" and plan.extra != "convolution"):
                label = "WRONG" if is_wrong(plan, verdict) else "open"
                print(
                    label, verdict, dict(each for each in vars(plan).items() if each not in usual), findings, flush=True
                )
    print(*(f"{sort}, {verdict}: {number}" for (sort, verdict), number in sorted(tally.items())), sep="\n")
    wrong = tally["sound", "deviates"] + tally["faulty", "accepted"]
    return wrong or tally["sound", "accepted"] < LEAST_ACCEPTED * (count // 2)


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))

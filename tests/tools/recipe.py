"""Show that the demo's training rests on no lucky seed. Run by `nox -s recipe`."""

import sys

from transformer_spec import impl
from transformer_spec.conformance.test_golden import assert_translates

SEEDS = range(20)


def main():
    failures = 0
    for masking in impl.MASKINGS:
        right = 0
        for seed in SEEDS:
            try:
                assert_translates(impl, impl.train_demo(seed, masking), masking)
                right += 1
            except AssertionError as error:
                print(f"Seed {seed}: {error}")
        print(f"masking={masking}: {right} of {len(SEEDS)} seeds give both translations", flush=True)
        failures += len(SEEDS) - right
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

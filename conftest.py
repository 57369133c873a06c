"""What pytest adds in a checkout: a choice of device, a guard against stale installs, and readable results."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from tools.reading import Reading

ROOT = Path(__file__).resolve().parent


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the torch device on which the clauses run (default: cpu)")


def refuse_other_copies():
    """The clauses import `transformer_spec`, and would pass on an installed copy whatever this checkout holds."""
    found = find_spec("transformer_spec") and find_spec("transformer_spec.impl")
    if not found:
        pytest.exit(f"transformer_spec is not installed. Run `pip install -e .` in {ROOT}", pytest.ExitCode.USAGE_ERROR)
    if (folder := Path(found.origin).resolve().parent) != ROOT / "impl":
        pytest.exit(
            f"transformer_spec.impl comes from {folder}, not from this checkout. Run `pip install -e .` in {ROOT}",
            pytest.ExitCode.USAGE_ERROR,
        )


def pytest_configure(config):
    import torch

    from tools.failing import Failing  # it imports the package, which must first be known to be ours

    try:
        torch.zeros(1, device=config.getoption("device")).item()
    except (AssertionError, ImportError, RuntimeError) as error:  # each backend has its own way of being absent
        raise pytest.UsageError(f"--device {config.getoption('device')} cannot be used: {error}") from error
    config.pluginmanager.register(Reading())
    config.pluginmanager.register(Failing())


def pytest_report_header(config):
    import torch

    return f"torch {torch.__version__} on {config.getoption('device')}"


refuse_other_copies()  # now, because pytest imports spec/conftest.py before it calls any hook

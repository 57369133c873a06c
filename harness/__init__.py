"""Check any PyTorch Transformer against an executable specification: `check(module)`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .api import check
    from .comparing.compare import compare
    from .comparing.gate import record, verify
    from .comparing.transfer import transfer
    from .reports.report import Report
    from .testing import as_tests
    from .watching.watch import watch

__all__ = ["Report", "as_tests", "check", "compare", "record", "transfer", "verify", "watch"]

# Imported on first use, so that `transformer-spec --help` does not wait for torch.
_HOMES = {
    "Report": ".reports.report",
    "as_tests": ".testing",
    "check": ".api",
    "compare": ".comparing.compare",
    "record": ".comparing.gate",
    "transfer": ".comparing.transfer",
    "verify": ".comparing.gate",
    "watch": ".watching.watch",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

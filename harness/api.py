"""`check`, for whatever the command takes and for live modules."""

import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from . import runner
from .reports.data import Data
from .reports.report import Aspect, Report, Reports
from .targets.build import build
from .targets.checking import TIMEOUT, Run, check_target
from .targets.narrow import narrowed


def check(
    module: nn.Module | Callable[..., Any] | str | os.PathLike[str],
    *,
    kind: str | None = None,
    heads: int | None = None,
    call: Callable[..., Any] | None = None,
    example: tuple[Any, Any] | None = None,
    pad_id: int | None = None,
    allow: Iterable[str] = (),
    generate: Callable[..., Any] | None = None,
) -> Report:
    """Check an attention, a layer, a stack, a positional encoding or a whole model, and name what is wrong with it.

    A module comes back as it was. A class is built small, and a path or `"file.py:EXPR"` is checked as by the command.
    The keywords are hints for what cannot be found: `example=(args, kwargs)` is one valid call,
    `call=lambda module, src, tgt: ...` wraps the call, and `allow` lists causes that are meant.
    """
    allowed = [allow] if isinstance(allow, str) else [*allow]
    hints: Data = {"kind": kind, "heads": heads, "pad_id": pad_id, "allow": allowed}
    live: Data = {"call": call, "example": example, "generate": generate}
    if isinstance(module, str | os.PathLike):
        if given := [name for name, hint in live.items() if hint]:
            raise TypeError(f"{given[0]} cannot reach the process in which {module} is checked; pass the module itself")
        return Reports.of(check_target(os.fspath(module), Run(hints, TIMEOUT)))
    whole = build(module, hints).module if isinstance(module, type) else module
    narrow = narrowed(whole) if example is None else None
    report = runner.check(narrow.module if narrow else whole, **hints, **live)
    report.aspects += [Aspect("Judged", "", [narrow.call or ""])] if narrow else []
    for message in report.warnings:
        warnings.warn(message, stacklevel=2)
    return report

"""`check`: run the clauses on anyone's module, and name what is wrong with it."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from torch import nn

from .analysis import analyse
from .calling.calls import Uncallable, materialised
from .calling.hints import BadHint, Hints
from .core.causes import UNCALLABLE, UNREADABLE, Finding
from .core.weights import members
from .judging.clauses import clauses as clauses
from .judging.failures import CRASH
from .judging.verdict import judge, judge_alone, unread, waive
from .reading.alone.read import read_alone
from .reading.crashes import own_mistake
from .reports.report import Report
from .tracing.borrow import Borrowed, borrow
from .tracing.exclusive import exclusive
from .tracing.ops import REFUSALS, describe, place_of
from .tracing.wrappers import unwrapped

PARAMETER_LIMIT = 200_000_000  # the work takes about 40 bytes for each


def check(
    module: nn.Module | Callable[..., Any],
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

    The module comes back as it was. The keywords are hints for what cannot be found: `example=(args, kwargs)` is one
    valid call, `call=lambda module, src, tgt: ...` wraps the call, and `allow` lists causes that are meant.
    """
    hints, allowed = (
        Hints(kind, heads, call, example, pad_id, generate),
        [allow] if isinstance(allow, str) else [*allow],
    )
    name = name_of(module)
    with exclusive(), _progress(name) as progress:
        report = _report(name, as_module(module), hints, allowed, progress)
    waive(report, allowed)
    if kind and report.kind not in (None, kind):
        report.warnings.append(f"kind={kind!r} was given, but the module reads as {report.kind!r}")
    for message in report.warnings:
        warnings.warn(message, stacklevel=2)
    return report


def _report(
    name: str, module: nn.Module, hints: Hints, allowed: list[str], progress: Callable[[str], object]
) -> Report:
    if (size := size_of(module)) > PARAMETER_LIMIT:
        why = f"it has {size:,} parameters, and the limit is {PARAMETER_LIMIT:,}; build a smaller one"
        return unread(name, [UNREADABLE.seen(why)])
    try:
        with borrow(materialised(module, hints)) as borrowed:
            if alone := read_alone(borrowed, hints):
                return judge_alone(name, borrowed, alone, allowed)
            try:
                return judge(name, analyse(borrowed, hints, progress), allowed, progress)
            except Uncallable as failure:
                return unread(name, _why_uncallable(failure, borrowed))
    except BadHint:
        raise
    except Uncallable as failure:
        return unread(name, _why_uncallable(failure, None))
    except REFUSALS as error:
        return unread(name, [CRASH.seen(describe(error), "", [place_of(error)])])


def _why_uncallable(failure: Uncallable, borrowed: Borrowed | None) -> list[Finding]:
    convention, error = failure.likeliest, failure.error
    mistakes = list(own_mistake(borrowed, convention, convention.case())) if borrowed and convention else []
    return mistakes or [UNCALLABLE.seen(describe(error), "", [place_of(error)])]


def size_of(module: nn.Module) -> int:
    parameters = (each for each in members(module).values() if isinstance(each, nn.Parameter))
    return sum(each.numel() for each in parameters if not nn.parameter.is_lazy(each))


def name_of(target: object) -> str:
    target = unwrapped(target) if isinstance(target, nn.Module) else target
    return getattr(target, "__name__", type(target).__name__)


def as_module(target: object) -> nn.Module:
    if isinstance(target, nn.Module):
        return unwrapped(target)
    if isinstance(target, type):
        raise TypeError(f"{target.__name__} is a class, expected an instance such as {target.__name__}(...)")
    if not callable(target):
        raise TypeError(f"got {type(target).__name__}, expected a torch.nn.Module or a function")
    module = nn.Module()
    module.forward = target
    return module


@contextlib.contextmanager
def _progress(name: str) -> Iterator[Callable[[str], object]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda step: None
        return
    with console.status("") as status:
        yield lambda step: status.update(console.render_str(f"{ascii(name)[1:-1]}: {step}", markup=False))

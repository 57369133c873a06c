"""`check`: run the clauses on anyone's module, and name what is wrong with it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rich.console import Console
from torch import nn

from .analysis import analyse
from .calling.calls import Uncallable, materialised
from .calling.hints import BadHint, Hints
from .calling.kernel_search import takes_qkv
from .core.causes import UNCALLABLE, UNREADABLE
from .core.weights import members
from .judging.aspects import never_ran
from .judging.clauses import clauses as clauses
from .judging.failures import CRASH
from .judging.given import example_for, given_subject
from .judging.kernel import kernel_of
from .judging.kernels_within import joined, judge_function, kernels_in
from .judging.layers import by_layers, is_unread, with_towers
from .judging.streams import judge_streams
from .judging.usage import with_usage
from .judging.verdict import judge, judge_alone, judge_given, judge_uncallable, unread, waive, with_laws, with_repeats
from .laws.behaviour import PICKS_AT_RANDOM
from .reading.alone.read import read_alone
from .reading.layers import Layer, Survey, survey
from .reports.report import Report
from .reports.waivers import waived_everywhere
from .tracing.borrow import Borrowed, at_rest, borrow
from .tracing.branches import noting
from .tracing.depth import Stack, Unlike, stacks_of, stood_for
from .tracing.exclusive import exclusive
from .tracing.ops import REFUSALS, defined_at, describe, files_of, place_of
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
    waivers: bool = True,
) -> Report:
    """Of a live module. `api.check` explains the hints. `waivers` says whether those in its source count."""
    hints, allowed = (
        Hints(kind, heads, call, example, pad_id, generate),
        [allow] if isinstance(allow, str) else [*allow],
    )
    name = name_of(module)
    with exclusive(), _progress(name) as progress, noting(files_of(as_module(module))) as lines:
        report = _with_kernels(name, module, hints, allowed, progress)
        while waivers and (more := [id for id in waived_everywhere(report.findings) if id not in allowed]):
            allowed += more  # they enter the formula, which may bring another fault to light
            report = _with_kernels(name, module, hints, allowed, progress)
    waive(report, allowed)
    report.aspects += never_ran(lines) if report.aspects else []
    if kind and report.kind not in (None, kind):
        report.warnings.append(f"kind={kind!r} was given, but the module reads as {report.kind!r}")
    return report


def _with_kernels(
    name: str, target: Callable[..., Any], hints: Hints, allowed: list[str], progress: Callable[[str], object]
) -> Report:
    """What computes attention tile by tile, or outside torch, has no steps to read. It is held to torch as a whole."""
    module = as_module(target)
    read = partial(_Job(name, hints, allowed, progress).with_towers, module)
    if not (size_of(module) or hints.call or hints.example or hints.kind) and takes_qkv(target):
        with at_rest(module):
            kernel = kernel_of(target)
            return judge_function(name, kernel, defined_at(target), read) if kernel else read()
    if (report := read()) or size_of(module) > PARAMETER_LIMIT:
        return report
    kernels = kernels_in(module)
    if not (reports := kernels.examined(module, hints)):
        return report
    with kernels.intercepted():
        return joined(read(), reports)


@dataclass(frozen=True)
class _Job:
    name: str
    hints: Hints
    allowed: list[str]
    progress: Callable[[str], object]

    def report(self, module: nn.Module) -> Report:
        """Of layers that repeat, the first ones are enough, once the others are seen to compute the same."""
        if stacks := stacks_of(module):
            with contextlib.suppress(Unlike):
                return with_repeats(self._guarded(module, stacks), stacks)
        return self._guarded(module, [])

    def with_towers(self, module: nn.Module) -> Report:
        return with_towers(self.report(module), module, replace(self, hints=Hints()).report)

    def _guarded(self, module: nn.Module, stacks: list[Stack]) -> Report:
        if (size := size_of(module, stacks)) > PARAMETER_LIMIT:
            why = f"it has {size:,} parameters, and the limit is {PARAMETER_LIMIT:,}; build a smaller one"
            return unread(self.name, [UNREADABLE.seen(why)])
        try:
            usable = materialised(module, self.hints)
            if stacks and usable is not module:
                raise Unlike
            return self._whole_or_by_layers(usable, stacks)
        except BadHint:
            raise
        except Uncallable as failure:
            return unread(self.name, [UNCALLABLE.seen(describe(failure.error), "", [place_of(failure.error)])])
        except REFUSALS as error:
            return _crashed(self.name, error)

    def _whole_or_by_layers(self, module: nn.Module, stacks: list[Stack]) -> Report:
        hints = self.hints
        with borrow(module, stacks=stacks) as borrowed:
            whole = self._whole(borrowed)
            is_open = is_unread(whole) or (hints.example and whole.verdict == "unchecked")
            if hints.recorded or not is_open or any(each.cause is PICKS_AT_RANDOM for each in whole.findings):
                return whole
            borrowed.randomise(0)
            if not (example := example_for(borrowed, hints)):
                return whole
            found = survey(borrowed, example) if is_unread(whole) else Survey()
            subject = given_subject(borrowed, example, [each.module for each in found.layers])
            laws = judge_given(self.name, borrowed, subject, self.progress)
        if (report := by_layers(whole, laws, found, self._layer, is_known=bool(hints.example))) is not None:
            return report
        return with_laws(whole, laws) if hints.example and whole.verdict == "unchecked" else whole

    def _layer(self, layer: Layer) -> Report:
        def read(call: tuple[Any, Any]) -> Report:
            return replace(self, hints=Hints(recorded=call))._guarded(layer.module, [])

        has_two = layer.joins or layer.has_weights_for_another
        return judge_streams(self.name, layer, read) if has_two else read(layer.call)

    def _whole(self, borrowed: Borrowed) -> Report:
        if not (borrowed.stacks or self.hints.recorded) and (alone := read_alone(borrowed, self.hints)):
            return judge_alone(self.name, borrowed, alone, self.allowed)
        try:
            analysis = with_usage(analyse(borrowed, self.hints, self.progress), self.progress)
            return judge(self.name, analysis, self.allowed, self.progress)
        except BadHint:
            raise
        except REFUSALS as error:
            if borrowed.stacks:
                raise Unlike from None
            if isinstance(error, Uncallable):
                return judge_uncallable(self.name, borrowed, error)
            return _crashed(self.name, error)


def _crashed(name: str, error: BaseException) -> Report:
    return unread(name, [CRASH.seen(describe(error), "", [place_of(error)])])


def size_of(module: nn.Module, stacks: Iterable[Stack] = ()) -> int:
    """Without the layers that the `stacks` leave out."""
    left_out = stood_for(stacks)
    parameters = (each for each in members(module).values() if isinstance(each, nn.Parameter))
    return sum(each.numel() for each in parameters if not (nn.parameter.is_lazy(each) or each in left_out))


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

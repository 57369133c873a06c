"""Kernels inside a module. Each is held to torch by itself, and torch then stands in for it while the rest is read."""

import contextlib
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from types import CodeType, FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from ..calling.calls import Uncallable, find_calls
from ..calling.hints import Hints
from ..calling.kernel import Kernel, Problem, canonical, laid_out, qkv_in
from ..calling.kernel_search import signature_of, takes_qkv
from ..core.causes import Place, one_per_cause
from ..reports.report import Aspect, Report
from ..tracing.borrow import at_rest, borrow
from ..tracing.depth import PLAIN, assigned
from ..tracing.ops import PLUMBING, REFUSALS, defined_at, leaves
from .kernel import is_in_one_piece, judge_kernel, kernel_of

LAYOUTS = {4: ("b h l d", "b l h d"), 3: ("bh l d",)}
NO_WEIGHTS = "attention.other-shape"
WHAT_READING_JUDGES = "kernel.scale", "kernel.mask"
WRONG_ON_ANY_CALL = "rotary.", "layout.", "unexplained"  # so they are not true of what equals torch on one
# The module decides these, and may never pass a view or another shape.
LEFT_TO_THE_MODULE = (
    "scale",
    "any-shape",
    "grouped-keys",
    "unequal-lengths",
    "strides",
    "leaves-no-trace",
    "half-precision",
)


@dataclass(frozen=True)
class Site:
    """A function that the module's code calls by name."""

    owner: Any  # a namespace, a module or an autograd.Function
    name: str
    function: Callable[..., Any]

    def replaced(self, by: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
        new = partial(by, self)
        if isinstance(self.owner, type):
            return mock.patch.object(self.owner, self.name, new)
        return assigned(self.owner if isinstance(self.owner, dict) else vars(self.owner), self.name, new)

    def use(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Hashable, list[Tensor], dict[str, Any]] | None:
        """What tells one way of calling it from another, with its Q, K and V and its other arguments."""
        signature = signature_of(self.function)
        options = dict(signature.bind(*args, **kwargs).arguments)
        tensors: list[Any] = [options.pop(name, None) for name in qkv_in(signature)]
        if [*leaves(options)] or not all(isinstance(each, Tensor) and each.ndim in LAYOUTS for each in tensors):
            return None
        own = vars(self.owner).items() if isinstance(self.owner, nn.Module) else ()
        settings = [(name, value) for name, value in own if isinstance(value, PLAIN) and name != "training"]
        code = getattr(self.function, "__func__", self.function)
        return (code, repr(options), repr(settings), tensors[0].ndim, tensors[0].size(-1)), tensors, options


@dataclass
class Kernels:
    sites: list[Site]
    seen: dict[Hashable, tuple[Site, dict[str, Any], int, int]] = field(default_factory=dict)
    read: dict[Hashable, Kernel] = field(default_factory=dict)

    @contextlib.contextmanager
    def intercepted(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for site in self.sites:
                stack.enter_context(site.replaced(self._called))
            yield

    def _called(self, site: Site, /, *args: Any, **kwargs: Any) -> Any:
        if use := site.use(args, kwargs):
            key, (q, k, v), options = use
            self.seen.setdefault(key, (site, options, q.ndim, q.size(-1)))
            if key in self.read and q.shape == k.shape == v.shape:
                return _by_torch(self.read[key], q, k, v)
        return site.function(*args, **kwargs)

    def examined(self, module: nn.Module, hints: Hints) -> list[Report]:
        """A report on each way in which one is called, unless its steps can be read as they are."""
        if not self.sites:
            return []
        with contextlib.suppress(Uncallable, *REFUSALS), self.intercepted(), borrow(module) as borrowed:
            next(find_calls(borrowed, hints))
        with at_rest(module):
            return [*self._reports()]

    def _reports(self) -> Iterator[Report]:
        for key, (site, options, rank, width) in self.seen.items():
            kernel = kernel_of(partial(_with_options, site.function, options), LAYOUTS[rank], width)
            if kernel and not is_in_one_piece(kernel):
                self.read[key] = kernel
                left_out = [f"kernel.{each}" for each in LEFT_TO_THE_MODULE]
                yield judge_kernel(site.name, kernel, defined_at(site.function), left_out)


def _with_options(function: Callable[..., Any], options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    signature = signature_of(function)
    bound = inspect.BoundArguments(signature, dict(zip(qkv_in(signature), (q, k, v), strict=True)) | options)
    result = function(*bound.args, **bound.kwargs)
    if not isinstance(result, Tensor):
        raise TypeError("torch could not stand in for its further results")
    return result


def _by_torch(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (canonical(each, kernel.layout, 1, len(each)) for each in (q, k, v))
    return laid_out(kernel.expected(Problem(q, k, v), [q, k, v]), kernel.layout).contiguous()


def kernels_in(module: nn.Module) -> Kernels:
    sites = {(id(site.owner), site.name): site for each in module.modules() for site in _sites(each)}
    sites.pop((id(module), "forward"), None)
    return Kernels([site for site in sites.values() if takes_qkv(site.function)])


def _sites(module: nn.Module) -> Iterator[Site]:
    """Its own methods, and the functions that they name. One that holds weights is more than a kernel."""
    methods = {name: each for kind in type(module).__mro__[::-1] for name, each in vars(kind).items()}
    own = {name: each for name, each in methods.items() if isinstance(each, FunctionType)}
    for name, method in own.items():
        if method.__code__.co_filename.startswith(PLUMBING):
            continue
        if name != "forward" or next(module.parameters(), None) is None:
            yield Site(module, name, getattr(module, name))
        for used in _names(method.__code__):
            value = method.__globals__.get(used)
            if isinstance(value, type) and issubclass(value, torch.autograd.Function):
                yield Site(value, "apply", value.apply)
            elif callable(value) and not isinstance(value, type | nn.Module):
                yield Site(method.__globals__, used, value)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _names(inner)


def judge_function(name: str, kernel: Kernel, place: Place, read: Callable[[], Report]) -> Report:
    """Where its steps can be read, that names a cause more closely. Whether it equals torch is never left to them."""
    if not is_in_one_piece(kernel):
        return judge_kernel(name, kernel, place)
    report = read()
    if report:
        is_plain = all(each.severity == "note" or each.id == NO_WEIGHTS for each in report.findings)
        return joined(report, [judge_kernel(name, kernel, place, WHAT_READING_JUDGES)]) if is_plain else report
    faults = [each.id for each in report.findings if each.severity == "fault"]
    return judge_kernel(name, kernel, place) if all(id.startswith(WRONG_ON_ANY_CALL) for id in faults) else report


def joined(report: Report, kernels: list[Report]) -> Report:
    """With what was found of its kernels. A clause's worst outcome counts."""
    outcomes = sorted((each for kernel in kernels for each in kernel.clauses), key=lambda each: each.status == "failed")
    findings = [each for kernel in kernels for each in kernel.findings]
    faults = [each.id for each in findings if each.severity == "fault"]
    aspect = Aspect("Kernel", "fails" if faults else "holds", faults or [*dict.fromkeys(each.name for each in kernels)])
    return replace(
        report,
        findings=one_per_cause([*findings, *report.findings]),
        clauses=[*report.clauses, *{each.id: each for each in outcomes}.values()],
        aspects=[*report.aspects, aspect],
    )

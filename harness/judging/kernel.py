"""Hold an attention function to the clauses of `spec/kernels/`."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..calling.kernel import LAYOUTS, Kernel, Problem
from ..calling.kernel_search import find_kernel
from ..core.case import Case
from ..core.causes import Finding, Place, one_per_cause
from ..core.clause import NotRun
from ..laws.kernels import OWN_WINDOW, UNREAD, error_of, first_wrong, problems
from ..reports.report import Aspect, Outcome, Report
from ..tracing.borrow import quiet
from ..tracing.ops import PRODUCTS, REFUSALS
from ..tracing.standins import standing_in
from ..tracing.trace import Recorder
from .clauses import kernel_clauses
from .running import outcome_of

AXES = {"b": "batch", "h": "head", "l": "position", "d": "feature", "bh": "batch x head", "bl": "token"}
# What is wrong on ordinary inputs is wrong on all others too, so these come first and end the search.
BASIC = "kernel.follows-the-scores", "kernel.any-length", "kernel.causal"
LONG = 300


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Silent, with the random state kept, and with NaN in memory that is not initialised."""
    with quiet(), standing_in(), contextlib.ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        torch.set_deterministic_debug_mode("warn")
        yield


def kernel_of(function: Callable[..., Any], layouts: tuple[str, ...] = LAYOUTS, width: int = 0) -> Kernel | None:
    with unobserved():
        kernel = find_kernel(function, layouts, width)
        return kernel and _with_own_window(kernel)


def _with_own_window(kernel: Kernel) -> Kernel:
    """A function that goes wrong just past some length may have a window of that size."""
    long = Problem.of(LONG, width=kernel.width)
    if not error_of(kernel, long):
        return kernel
    window = next((n for n in range(1, LONG) if error_of(kernel, Problem.of(n + 1, width=kernel.width))), None)
    return meant if error_of(meant := kernel.meant(own_window=window), long) == 0 else kernel


def is_in_one_piece(kernel: Kernel) -> bool:
    """Whether it computes all its scores with one product of torch's, so that its steps can be read."""
    problem = Problem.of(LONG, width=kernel.width)
    inputs = Case(
        dict(zip(("x", "memory", "value"), replace(kernel, dtype=torch.float64).inputs(problem), strict=True))
    )
    with contextlib.suppress(*REFUSALS), unobserved():
        trace = Recorder({}).run(lambda case: kernel(problem, [*case.inputs.values()]), inputs)
        return sum(node.op in PRODUCTS for node in trace.nodes) == 2
    return False


def judge_kernel(name: str, kernel: Kernel, place: Place, left_out: Collection[str] = ()) -> Report:
    findings, outcomes = list[Finding](), list[Outcome]()
    with unobserved():
        for clause in (each for each in kernel_clauses() if each.id not in left_out):
            if any(each.status == "failed" and each.id in BASIC for each in outcomes):
                outcomes.append(Outcome(clause.id, clause.statement, "not run", "it is wrong on ordinary inputs"))
            else:
                outcomes.append(outcome_of(clause, kernel, findings))
        findings = [_unless_local(kernel, each) for each in findings]
    if window := kernel.meaning.own_window:
        findings.append(OWN_WINDOW.seen(f"the nearest {window}"))
    findings = one_per_cause(replace(each, places=[place]) for each in findings)
    ids = {
        status: [each.id.removeprefix("kernel.") for each in outcomes if each.status == status]
        for status in ("passed", "not run")
    }
    unknown = [name for name in [*kernel.signature.parameters][3:] if name not in kernel.roles]
    aspects = [Aspect("Holds", "", ids["passed"]), Aspect("Not tried", "", [*ids["not run"], *unknown])]
    axes = ", ".join(AXES[axis] for axis in kernel.layout.split())
    said = [f"[{axes}]", f"{'NumPy' if kernel.is_numpy else kernel.device}, {str(kernel.dtype).removeprefix('torch.')}"]
    said += ["causal"] * kernel.meaning.is_causal
    aspects = [Aspect("Called with", "", said), *(each for each in aspects if each.details)]
    reference = "scaled_dot_product_attention"
    return Report(
        name, "kernel", reference, findings, outcomes, said, design={"kernel": "; ".join(said)}, aspects=aspects
    )


def _unless_local(kernel: Kernel, finding: Finding) -> Finding:
    """Attention within blocks is a design, and a kernel that forgets the other tiles computes the same."""
    if finding.clause != "kernel.any-length" or kernel.takes("starts"):
        return finding
    for size in 4, 8, 16, 32, 64, 128:
        blocks = (replace(each, documents=(size,) * 3) for each in problems(kernel, [3 * size], causal=False))
        with contextlib.suppress(NotRun):
            if not first_wrong(kernel, blocks):
                return UNREAD.seen(f"Its attention within blocks of {size}")
    return finding

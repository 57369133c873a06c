"""Find whether a function is an attention kernel, and how it is called. Names propose, and results decide."""

import contextlib
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..core.compare import difference
from ..tracing.ops import REFUSALS
from .kernel import LAYOUTS, Kernel, Meaning, Problem, qkv_in

ROLES = {
    "causal": "causal",
    "window": "window",
    "starts": "^cu_|offsets",
    "longest": "max_?(seq_?len|len|s$)",
    "scale": "scal",
    "mask": "^(?!block_).*mask|bias$",
    "dropout": "drop",
    "tile": "block(?!_mask)|tile|chunk|bucket|^b_?[rcqkmn]$",
}
SCALES = (1, -0.5), (1, 0), (1, -1), (1, 0.5), (math.log(2), -0.5), (1 / math.log(2), -0.5)
LENGTHS = 16, 4, 64, 128, 2  # a faulty kernel is still right on one whole tile, or within one
ROWS = (2, 3), (1, 1)  # the batch and the heads


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """That of `forward` for a module, and for the `apply` of an `autograd.Function`."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        parameters = [*inspect.signature(owner.forward).parameters.values()]
        return inspect.Signature(parameters[parameters[0].name.lower()[:1] not in "qkv" :])
    return inspect.signature(function.forward if isinstance(function, nn.Module) else function)


def takes_qkv(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError):  # it has no signature
        return bool(qkv_in(signature_of(function)))
    return False


def find_kernel(function: Callable[..., Any], layouts: tuple[str, ...] = LAYOUTS, width: int = 0) -> Kernel | None:
    """One that equals torch on some problem, or else one whose result ignores the scores."""
    signature = signature_of(function)
    rest = [
        each
        for each in [*signature.parameters.values()][3:]
        if each.kind < each.VAR_POSITIONAL or each.kind == each.KEYWORD_ONLY
    ]
    roles = {each.name: role for each in rest if (role := _role(each.name))}
    if any(each.default is each.empty and each.name not in roles for each in rest):
        return None
    ran = []
    for kernel, problem, output in _calls_that_run(Kernel(function, signature, roles), layouts, width):
        for is_causal, scale in itertools.product((False, True), SCALES):
            meant = replace(kernel, meaning=Meaning(is_causal, scale))
            if (gap := difference(output, meant.expected(problem))) < 0.1 and gap <= meant.tolerance(problem):
                return meant
        ran.append((kernel, problem))
    with contextlib.suppress(*REFUSALS):  # under a wrong layout its length may be 1, so every call must agree
        if ran and not width and all(ignores_scores(*each) for each in ran):
            return ran[0][0]
    return None


def ignores_scores(kernel: Kernel, problem: Problem) -> bool:
    first, *others = (
        kernel(replace(problem, **{name: -getattr(problem, name)} if name else {})) for name in ("", *"qkv")
    )
    return [torch.equal(first, each) for each in others] == [True, True, False]


def _role(name: str) -> str | None:
    return next((role for role, pattern in ROLES.items() if re.search(pattern, name, re.IGNORECASE)), None)


def _calls_that_run(
    first: Kernel, layouts: tuple[str, ...], known: int
) -> Iterator[tuple[Kernel, Problem, torch.Tensor]]:
    """In the first dtype and on the first device that it accepts."""
    devices = ["cpu", *["cuda"] * torch.cuda.is_available()]
    dtypes = torch.float32, torch.float16, torch.bfloat16, torch.float64
    forms = [*(replace(first, device=device, dtype=dtype) for dtype in dtypes for device in devices)]
    for form in (forms[0], replace(first, is_numpy=True), *forms[1:]):
        runs = False
        for rows, width, length, layout in itertools.product(ROWS, [known] if known else (16, 64), LENGTHS, layouts):
            kernel, problem = replace(form, layout=layout, width=width), Problem.of(length, 0, width, *rows)
            try:
                output = kernel(problem).detach().cpu()
            except REFUSALS:
                continue
            runs = True
            yield kernel, problem, output
        if runs:
            return

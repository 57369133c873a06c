"""One pass of a borrowed module as its user would run it: in its own dtypes, with its casts honoured."""

import contextlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..calling.convention import Convention
from ..core.case import Case
from ..tracing.borrow import Borrowed
from ..tracing.ops import Widen, leaves, mapped
from ..tracing.standins import as_torch_has_them
from .origins import Origins


def run_as_it_came(
    borrowed: Borrowed, convention: Convention, case: Case, dtype: torch.dtype, origins: Origins, widen: bool = False
) -> Tensor:
    """Float arguments are given in `dtype`. With `widen`, the same rounded weights are computed with in float64."""

    def function(*args: Any, **kwargs: Any) -> Any:
        cast = {each: each.to(dtype) for each in leaves((args, kwargs)) if each.dtype == torch.float64}
        args, kwargs = mapped((args, kwargs), Tensor, lambda each: cast.get(each, each))
        origins.admit(filter(Tensor.is_floating_point, leaves((args, kwargs))), is_data=True)
        with Widen() if widen else contextlib.nullcontext(), origins:
            return convention.function(*args, **kwargs)

    with torch.no_grad(), borrowed.as_it_came() as tensors:
        origins.admit(tensors, is_data=False)
        origins.admit(filter(_is_weight, tensors), is_data=True)
        return replace(convention, function=function)(case)


def run_plainly(borrowed: Borrowed, convention: Convention, case: Case) -> Tensor:
    """With no stand-in and no function mode, which torch's compiled kernels would try to trace."""
    with torch.no_grad(), borrowed.as_it_came(plainly=True), as_torch_has_them():
        return convention(case.to(borrowed.dtype))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_weight(tensor: Tensor) -> bool:
    """A frozen vector may be a table of frequencies."""
    return isinstance(tensor, nn.Parameter) and (tensor.requires_grad or tensor.ndim > 1)

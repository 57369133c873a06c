"""Plain versions of the torch functions that refuse float64, or that hide their arithmetic from a trace."""

import contextlib
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

_calls: Counter[str] = Counter()
_originals: dict[Callable[..., Any], tuple[CodeType, Any]] = {}  # the code of each function that is replaced


def grouped_mm(
    rows: Tensor, matrices: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, **_: Any
) -> Tensor:
    if offs is None:
        return rows @ matrices
    *groups, unused = rows.tensor_split(offs.tolist())
    products = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    if bias is not None:
        products = [product + own for product, own in zip(products, bias, strict=True)]
    return torch.cat([*products, unused.new_zeros(len(unused), matrices.shape[-1])])


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _calls.update([checkpoint.__name__])
    own = {"use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop"}
    return function(*args, **{name: value for name, value in kwargs.items() if name not in own})


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    *_: Any,
    **__: Any,
) -> Any:
    _calls.update([flex_attention.__name__])
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    indices = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    if score_mod:
        scores = score_mod(scores, *indices)
    if block_mask is not None:
        scores = scores.masked_fill(~block_mask.mask_mod(*indices), -torch.inf)
    output = scores.softmax(-1).nan_to_num() @ value
    return (output, scores.logsumexp(-1)) if return_lse else output


@contextlib.contextmanager
def standing_in() -> Iterator[Counter[str]]:
    """Checkpointing and `flex_attention` pass no torch function mode, so they are replaced where they are defined.

    It gives a count of the calls to each.
    """
    _calls.clear()
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(torch.utils.checkpoint.checkpoint, checkpoint))
        if flex := sys.modules.get("torch.nn.attention.flex_attention"):
            stack.enter_context(_replaced(flex.flex_attention, flex_attention))
        yield _calls


@contextlib.contextmanager
def as_torch_has_them() -> Iterator[None]:
    """A stand-in must not pass what torch refuses or computes otherwise, so some calls are made without."""
    with contextlib.ExitStack() as stack:
        for function, code in _originals.items():
            stack.enter_context(_with_code(function, *code))
        yield


def _replaced(function: Callable[..., Any], instead: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """The function's own code is swapped, since users hold it under names of their own."""

    def detour(*args: Any, _instead: Callable[..., Any] = instead, **kwargs: Any) -> Any:
        return _instead(*args, **kwargs)

    function = inspect.unwrap(function)
    _originals.setdefault(function, (function.__code__, function.__kwdefaults__))
    return _with_code(function, detour.__code__, detour.__kwdefaults__)


@contextlib.contextmanager
def _with_code(function: Callable[..., Any], code: CodeType, defaults: Any) -> Iterator[None]:
    before = function.__code__, function.__kwdefaults__
    try:
        function.__code__, function.__kwdefaults__ = code, defaults
        yield
    finally:
        function.__code__, function.__kwdefaults__ = before

"""What the interception of torch functions needs: their names, their tensors, and the line that called them."""

import contextlib
import functools
import inspect
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.causes import Place
from .branches import followed
from .interceptor import Interceptor, Op, in_place
from .standins import grouped_mm

CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_dropout"}
RESHAPES = {"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"}
MOVES = {"transpose", "permute", "movedim", "swapaxes", "squeeze", "unsqueeze", "contiguous", "clone", "T", "mT", "t"}
MOVES |= {"moveaxis", "swapdims", "mH", "adjoint"}
KEEPS_VALUES = CASTS | DROPOUTS | RESHAPES | MOVES | {"detach", "data"}
PICKS = {"getitem", "split", "chunk", "unbind", "narrow", "select", "index_select", "tensor_split", "split_with_sizes"}
JOINS = {"cat", "concat", "concatenate", "stack", "pad", "setitem", "written"}
REPEATS = {"expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile"}
REARRANGES = RESHAPES | MOVES | PICKS | JOINS | REPEATS
PRODUCTS = {"matmul", "einsum"}
ACTIVATIONS = {"relu", "gelu", "silu", "leaky_relu", "elu", "mish", "tanh", "sigmoid", "softmax"}
REFUSALS = (Exception, SystemExit)  # what the user's code may raise without ending the check
NARROW = (torch.float32, torch.float16, torch.bfloat16, torch.complex64)
# What `rms_norm` takes for eps=None in the dtype that the borrowed module came in. None leaves it to torch.
DEFAULT_EPS: ContextVar[float | None] = ContextVar("default_eps", default=None)
# What the user's code is told when it asks for one of these: from the question, the tensor and the true answer.
PRETENDED = {"dtype", "device", "is_cuda", "is_cpu"}
PRETENCE: ContextVar[Callable[[str, Tensor, Any], Any] | None] = ContextVar("pretence", default=None)
# Frames that never hold the user's mistake.
FOLDERS = "core", "tracing", "calling", "laws", "reading", "comparing"
HARNESS = tuple(f"{Path(__file__).parents[1] / name}{os.sep}" for name in FOLDERS)
TRACING = f"{Path(__file__).parent}{os.sep}"
PLUMBING = (f"{Path(torch.__file__).parent}{os.sep}", *HARNESS)


def mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Nested arguments, with `change` applied to each instance of `kind`."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([mapped(item, kind, change) for item in value])
    if type(value) is dict:
        return {key: mapped(item, kind, change) for key, item in value.items()}
    return value


def leaves(value: Any, kind: type = Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item, kind)
    elif kind is Tensor and hasattr(value, "__dataclass_fields__"):
        yield from leaves(vars(value))


@functools.cache
def _is_users(file: str) -> bool:
    return not (file.startswith(PLUMBING) or "einops" in Path(file).parts)


def files_of(module: torch.nn.Module) -> list[str]:
    """Those that hold the user's own classes, or the function that stands for a module. A library's are left out."""
    classes = {kind for each in module.modules() for kind in type(each).__mro__}
    methods = [method for kind in classes for method in vars(kind).values() if inspect.isfunction(method)]
    files = sorted({defined_at(module).file or "", *(defined_at(each).file or "" for each in methods)})
    return [file for file in files if file and _is_users(file) and "site-packages" not in Path(file).parts]


def here(paths: Mapping[int, str]) -> Place:
    """The innermost submodule on the call stack, and the innermost line of the user's code inside the module's call."""
    path, source = None, None
    frame: FrameType | None = sys._getframe(1)
    while frame and (path is None or source is None) and frame.f_code.co_name != "invoke_users_code":
        code = frame.f_code
        if source is None and _is_users(code.co_filename):
            source = code.co_filename, frame.f_lineno
        if path is None and code.co_argcount:
            path = paths.get(id(frame.f_locals.get(code.co_varnames[0])))
        frame = frame.f_back
    return Place(path or "", *source) if frame and source else Place(path or "")


def invoke_users_code(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Marks where the harness ends on the call stack."""
    with followed():
        return function(*args, **kwargs)


def place_of(error: BaseException) -> Place:
    """The innermost line of the user's code that the error passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    start = next((i for i, frame in enumerate(frames) if frame.name == "invoke_users_code"), len(frames))
    users = [
        frame for frame in frames[start:] if _is_users(frame.filename) and not frame.filename.startswith("<frozen")
    ]
    return Place("", users[-1].filename, users[-1].lineno) if users else Place()


def defined_at(function: Callable[..., Any]) -> Place:
    """The line of its `def`. For a module, or the `apply` of an `autograd.Function`, that of its `forward`."""
    owner = getattr(function, "__self__", None) if getattr(function, "__name__", "") == "apply" else function
    code = getattr(inspect.unwrap(getattr(owner, "forward", function)), "__code__", None)
    if not code:
        return Place()
    lines = itertools.count(code.co_firstlineno)
    undecorated = (line for line in lines if not linecache.getline(code.co_filename, line).lstrip().startswith("@"))
    return Place("", code.co_filename, next(undecorated))


def describe(error: BaseException) -> str:
    place, text = place_of(error), " ".join(str(error).split())
    where = f" at {place.file}:{place.line}" if place.file else ""
    return f"{type(error).__name__}{where}: {text[:300]}".rstrip(": ")


class Widen(Interceptor):
    """Keeps a pass in float64 on the CPU, whatever casts the code asks for, so that rounding hides no fault."""

    def answer(self, op: Op) -> Any:
        return in_float64(op)


def in_float64(op: Op) -> Any:
    name, func, args, kwargs = op.name, op.function, op.args, op.kwargs
    if name in PRETENDED and (pretence := PRETENCE.get()) and args and _user_asks():
        return pretence(name, args[0], func(*args))
    if name in ("float", "half", "bfloat16"):
        return args[0].double()
    if name == "cuda":
        return args[0]
    if name in ("rms_norm", "add"):
        args, kwargs = _with_own_eps(name, args, kwargs)
    if name == "grouped_mm":
        return grouped_mm(*args, **kwargs)
    if name in ("to", "type"):
        args = tuple(map(_wider, args))
    if kwargs:
        kwargs = kwargs | {key: _wider(kwargs[key]) for key in ("dtype", "device") if key in kwargs}
    if _holds_narrow(args) or (kwargs and _holds_narrow(kwargs.values())):
        kept = 1 if in_place(func) or func.__name__ in ("__get__", "__set__") else 0
        rest, kwargs = mapped((args[kept:], kwargs), Tensor, lambda x: x.to(_wider(x.dtype)))
        args = (*args[:kept], *mapped(rest, torch.dtype, _wider))
    if name == "scaled_dot_product_attention":
        names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"
        return _attention(func, dict(zip(names, args, strict=False)) | kwargs)
    return func(*args, **kwargs)


def _user_asks() -> bool:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    asker = next(code for code in codes if code.co_name != "answer" and not code.co_filename.startswith(TRACING))
    return _is_users(asker.co_filename)


def _attention(func: Any, given: dict[str, Any]) -> Any:
    """The kernel that the module asked for may refuse float64. The fused ones take a mask beside `is_causal`."""
    if given.get("is_causal") and type(mask := given.get("attn_mask")) is Tensor and given["query"].ndim == 4:
        later = torch.ones(given["query"].shape[-2], given["key"].shape[-2], dtype=torch.bool).triu(1)
        both = torch.where(later, -torch.inf, mask) if mask.is_floating_point() else mask & ~later
        given |= {"attn_mask": both, "is_causal": False}
    with contextlib.nullcontext() if torch.backends.cuda.math_sdp_enabled() else sdpa_kernel(SDPBackend.MATH):
        return func(**given)


def _with_own_eps(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An eps that follows the dtype, as `eps=None` or as `torch.finfo(x.dtype).eps`, is not to be widened with it."""
    own, wide = DEFAULT_EPS.get(), sys.float_info.epsilon
    if own and name == "rms_norm" and (*args[3:], kwargs.get("eps"))[0] in (None, wide):
        return args[:3], kwargs | {"eps": own}
    return tuple(own if own and type(each) is float and each == wide else each for each in args), kwargs


def _holds_narrow(values: Iterable[Any]) -> bool:
    """One loop, since it runs for every torch call."""
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in NARROW:
                return True
        elif _holds_narrow(value) if type(value) in (list, tuple) else type(value) is torch.dtype and value in NARROW:
            return True
    return False


def _wider(argument: Any) -> Any:
    if isinstance(argument, torch.dtype):
        return torch.promote_types(argument, torch.float64) if argument in NARROW else argument
    if argument is torch.FloatTensor:
        return torch.DoubleTensor
    is_device = isinstance(argument, torch.device) or (isinstance(argument, str) and "Tensor" not in argument)
    return "cpu" if is_device else argument

"""The one way in which the harness comes between the user's code and torch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.overrides import TorchFunctionMode

from .branches import unfollowed

ALIASES = {
    "add": ("radd", "iadd"),
    "sub": ("rsub", "isub", "subtract"),
    "mul": ("rmul", "imul", "multiply"),
    "div": ("truediv", "rtruediv", "itruediv", "rdiv", "idiv", "divide", "true_divide"),
    "clamp": ("clip", "clamp_min", "clamp_max"),
    "norm": ("linalg_norm", "linalg_vector_norm"),
    "matmul": ("mm", "bmm", "linalg_matmul"),
}
NAMES = {alias: name for name, aliases in ALIASES.items() for alias in aliases}
OPERATORS_IN_PLACE = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow")}


@dataclass(slots=True)
class Op:
    """One call of torch. An interceptor may change its arguments before it runs."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Interceptor(TorchFunctionMode):
    """Within its `with` block, every call of torch gets the result that `answer` gives."""

    def answer(self, op: Op) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = Op(name_of(func), func, args, kwargs or {})
        return unfollowed(self.answer, op)


@functools.lru_cache(4096)
def name_of(function: Callable[..., Any]) -> str:
    """One name for an operation, whether it is spelt as a function, a method, an operator or in place."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
    if name in ("__float__", "__int__", "__bool__"):  # these give Python numbers, unlike their namesakes
        return name
    name = name.strip("_")
    return NAMES.get(name, name)


def in_place(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    return name in OPERATORS_IN_PLACE or (name.endswith("_") and not name.endswith("__"))

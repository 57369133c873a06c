"""From an instance, a class, a factory or a table function to something that `check` takes."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from .errors import TargetError
from .loading.program import Missing
from .sizes import guess


@dataclass(frozen=True)
class Built:
    module: Any
    call: str | None = None  # if arguments had to be chosen
    warning: str | None = None


def build(value: object, hints: Mapping[str, Any]) -> Built:
    """Arguments that have to be chosen agree with the hints."""
    if isinstance(value, Missing):
        raise TargetError(value._reason)
    if isinstance(value, nn.Module):
        return Built(value)
    if not callable(value) or (isinstance(value, type) and not issubclass(value, nn.Module)):
        raise TargetError(f"Expected an nn.Module, its class or a function, but got {_sort(value)}.")
    name, parameters = getattr(value, "__name__", "factory"), inspect.signature(value).parameters
    arguments = guess(parameters, hints.get("heads"), hints.get("pad_id"))
    shown = (f"{key}={'...' if each is ... else repr(each)}" for key, each in arguments.items())
    call = f"{name}({', '.join(shown)})"
    if unknown := [key for key, each in arguments.items() if each is ...]:
        if isinstance(value, type):
            raise TargetError(f"Cannot tell what to pass for {', '.join(unknown)}. Write the call out:\n{call}")
        return Built(value, warning=f"It was read as a function. If it builds a module, write {call}.")
    unnamed = [
        arguments.pop(key) for key in list(arguments) if parameters[key].kind is inspect.Parameter.POSITIONAL_ONLY
    ]
    try:
        made = value(*unnamed, **arguments)
    except Exception as error:
        error.add_note(f"It was built as {call}. To use other arguments, write the call out.")
        raise
    if isinstance(made, nn.Module):
        return Built(made, call if unnamed or arguments else None)
    if hasattr(made[0] if isinstance(made, tuple) and made else made, "__array__"):  # a tensor, or NumPy's
        return Built(value)
    raise TargetError(f"{call} returned {_sort(made)}, not an nn.Module or a table of positions.")


def _sort(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a value of type {type(value).__name__}"

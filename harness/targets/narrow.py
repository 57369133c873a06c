"""A narrow copy of a model that is too large to check, or that has no values. Faults seldom depend on width."""

import contextlib
import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from ..runner import PARAMETER_LIMIT, size_of
from ..tracing.depth import lists_in, settings_of
from ..tracing.ops import REFUSALS
from .build import Built
from .building.scale import Widths, scale
from .loading.guard import silenced

HOLDERS = "config", "cfg", "args", "params", "configuration"


def narrowed(module: object) -> Built | None:
    """None if it can be checked as it is, or if its class and its configuration do not make it what it is."""
    if not isinstance(module, nn.Module) or not (size_of(module) > PARAMETER_LIMIT or _is_meta(module)):
        return None
    config = next((vars(module)[name] for name in HOLDERS if name in vars(module)), None)
    with contextlib.suppress(*REFUSALS), silenced(), torch.random.fork_rng([]):
        if config is None or _outline(_on_meta(module, config)) != _outline(module):
            return None
        kinds = _kinds(module)
        for depth in range(2, 1 + max(map(len, _stacks(module)), default=2)):
            small, changed = _smaller(config, depth)
            if _kinds(trial := _on_meta(module, small)) == kinds and size_of(trial) <= PARAMETER_LIMIT:
                torch.manual_seed(0)
                with torch.device("cpu"):
                    made = type(module)(small)
                sizes = ", ".join(f"{name}={value}" for name, value in changed.items() if type(value) is int)
                return Built(made, f"a narrow copy of its {size_of(module):,} parameters, with {sizes or 'its sizes'}")
    return None


def _is_meta(module: nn.Module) -> bool:
    return any(each.is_meta for each in module.parameters())


def _on_meta(module: nn.Module, config: Any) -> nn.Module:
    with torch.device("meta"):
        return type(module)(copy.deepcopy(config))


def _outline(module: nn.Module) -> list[object]:
    """All that tells it from a new one, but for its values and its mode."""
    shapes = [(name, each.shape) for name, each in module.named_parameters(remove_duplicate=False)]
    patched = [name for name, each in module.named_modules() if "forward" in vars(each)]
    return [
        shapes,
        patched,
        *((name, type(each)) for name, each in module.named_modules()),
        *map(settings_of, _stacks(module)),
    ]


def _stacks(module: nn.Module) -> list[list[nn.Module]]:
    return [[*holder.children()] for *_, holder in lists_in(module) if isinstance(holder, nn.ModuleList)]


def _kinds(module: nn.Module) -> list[int]:
    """How many kinds of layer each stack has."""
    return [len({*settings_of(stack)}) for stack in _stacks(module)]


def _fields(config: Any) -> dict[str, Any]:
    return {str(name): value for name, value in (config if isinstance(config, dict) else vars(config)).items()}


def _smaller(config: Any, depth: int) -> tuple[Any, dict[str, Any]]:
    """With the fields that were changed. The configurations that it holds are made smaller too."""
    fields = _fields(config)
    chosen = scale([*fields.items()], {}, Widths.SMALL, {}, deep=True, long=False)
    layers = {old for name, old in fields.items() if chosen.meanings.get(name) == "layers" and type(old) is int}
    sizes = chosen.sizes | {("layers", old): min(old, depth) for old in layers}
    chosen = dataclasses.replace(chosen, sizes=sizes, layers=[*range(depth)])
    new = {name: chosen.of(name, value) for name, value in fields.items()}
    new |= {
        name: _smaller(value, depth)[0]
        for name, value in fields.items()
        if "config" in name and hasattr(value, "__dict__")
    }
    changed = {name: value for name, value in new.items() if value is not fields[name] and value != fields[name]}
    small = copy.deepcopy(config)
    (small if isinstance(small, dict) else vars(small)).update(changed)
    return small, changed

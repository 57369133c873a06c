"""What the names of arguments and methods suggest. A name only proposes a call; what the call returns decides."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...calling.hints import likely_widths, stated


def pattern(text: str) -> Callable[[str], object]:
    return re.compile(text, re.IGNORECASE).search


CACHE = pattern(r"cache|past|present|(^|_)kvs?($|_)|(^|_)states?$|^mems$|^inference_params$")
CACHE_FLAG = pattern(r"^(?!reset|clear|no_|skip).*(cache|past|present|kv|intermediates|incremental|^decod(e|ing)$)")
POSITION = pattern(r"(^|_)pos(ition)?s?(_ids?|_idx|_index)?$|offset|^start|^step$|^t$|_len(gth)?$|_ind(ex|ices)$")
FIRST_STEP = pattern(r"prefill|first|^(reset|clear)")
LABELS = pattern(r"labels?$|^targets?(_ids)?$|^y$|^(tgt|trg)_(out|y)")
SET_UP = pattern(r"^(set_?up|set|init(iali[sz]e)?|allocate|enable|build|prepare|start)_(\w+_)?caches?$")
RESET = pattern(r"^(reset|clear|empty|flush)(_(\w+_)?(caches?|kv|state))?$")
NEW_CACHE = pattern(r"^(new|make|create|init|allocate|empty|build|get)_(\w+_)?(caches?|state)$")
DEPTH = pattern(r"^(n|num)_?(hidden_|decoder_)?(layers?|blocks)$|^(depth|layers)$")
CONTEXT = pattern(r"^(block_size|n_ctx|n_positions)$|^(context|ctx)(_(size|len|length|window))?$|^max_?(seq|pos|len)")
HEADS = pattern(r"^(n|num)_?(attention_)?heads?$|^heads$")
HEAD_WIDTH = pattern(r"head_(dim|size|width)|d_head|dim_head")
SIZES = DEPTH, HEADS, HEAD_WIDTH, pattern(r"(kv|key_value)_heads?$")


def methods(module: nn.Module, named: Callable[[str], object]) -> list[str]:
    """Its public methods of such a name, apart from torch's."""
    return [name for name in _public_methods(tuple(type(module).__mro__)) if named(name)]


@functools.lru_cache(256)
def _public_methods(bases: tuple[type, ...]) -> list[str]:
    own = [vars(base) for base in bases if not base.__module__.startswith("torch.")]
    found = {name for each in own for name, value in each.items() if inspect.isfunction(value) and name[0] != "_"}
    return sorted(name for name in found if not hasattr(nn.Module, name))


def stated_number(module: nn.Module, named: Callable[[str], object]) -> int | None:
    return next((value for name, value in stated(module) if named(name) and value > 0), None)


def depth_of(module: nn.Module) -> int:
    lists = [len(each) for each in module.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    return stated_number(module, DEPTH) or [*lists, 1][0]


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    everything = inspect.signature(function).parameters
    return {name: p for name, p in everything.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def is_flag(parameter: inspect.Parameter) -> bool:
    annotation = getattr(parameter.annotation, "__name__", "") + str(parameter.annotation)
    by_name = parameter.name.startswith(("use_", "return_", "is_", "do_"))
    return by_name or type(parameter.default) is bool or "bool" in annotation


def sized_call(function: Callable[..., Any], module: nn.Module, batch: int, length: int) -> Any:
    """Call what makes or sets up a cache, with the sizes that its arguments' names ask for."""
    values: dict[str, Any] = {}
    for name, parameter in named_parameters(function).items():
        if "batch" in name or name in ("b", "bs", "bsz"):
            values[name] = batch
        elif parameter.default is parameter.empty:
            values[name] = _size(name, module, length)
    return function(**values)


def _size(name: str, module: nn.Module, length: int) -> Any:
    fixed: Mapping[str, Any] = {"device": torch.device("cpu"), "dtype": torch.float64, "model": module}
    if name in fixed:
        return fixed[name]
    if re.search("len|seq|context|tokens|block_size|capacity|max_size", name):
        return min(length, stated_number(module, CONTEXT) or length)
    if DEPTH(name):
        return depth_of(module)
    aliases = ["config", "cfg", "args", "params"] if name in ("config", "cfg", "args") else []
    own = [getattr(module, each) for each in [name, *aliases] if hasattr(module, each)]
    kinds = [name.__eq__, *(kind for kind in SIZES if kind(name))]
    found = [*own, *filter(None, (stated_number(module, kind) for kind in kinds))]
    if not found and HEAD_WIDTH(name):
        return likely_widths(module)[0] // (stated_number(module, HEADS) or 1)
    return [*found, None][0]

"""A call for models that take source and target apart, in `encode` and `decode`, or together, as one pair."""

import dis
import inspect
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..tracing.ops import leaves
from .hints import Hints
from .search import SIDE_INPUT, signature_of

HALVES = ("encode", "decode"), ("encoder", "decoder")
HEADS = "project", "generator", "projection", "projection_layer", "fc_out", "output_layer", "lm_head", "head", "fc"
MEMORY = re.compile(r"mem|enc|context|features|^xa$|^src$|^source$|^z$", re.I).search
OF_SOURCE = re.compile(r"src|source|enc|mem|cross", re.I).search


@dataclass(frozen=True)
class EncodeDecode:
    """To be used as `call=`. Beside the source and the target, it takes the masks of both halves."""

    halves: tuple[str, str]
    head: str | None
    source: str  # the encoder's input, and the decoder's two
    memory: str
    target: str
    masks: dict[tuple[int, str], inspect.Parameter]  # by the half and its own name for it

    @property
    def __signature__(self) -> inspect.Signature:
        names = "the_module", "source", "target"
        inputs = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        masks = {each.name: each.replace(kind=each.KEYWORD_ONLY) for each in self.masks.values()}
        return inspect.Signature([*inputs, *masks.values()])

    def __call__(self, module: nn.Module, source: Any, target: Any, **masks: Any) -> Any:
        def given(half: int) -> dict[str, Any]:
            return {own: masks[each.name] for (n, own), each in self.masks.items() if n == half and each.name in masks}

        encode, decode = (getattr(module, name) for name in self.halves)
        memory = next(leaves(encode(**{self.source: source}, **given(0))))
        output = next(leaves(decode(**{self.memory: memory, self.target: target}, **given(1))))
        return getattr(module, self.head)(output) if self.head else output


def with_halves_joined(module: nn.Module, hints: Hints) -> Hints:
    """Any other module's hints stay as they are."""
    if hints.recorded:
        return hints
    has_forward = type(module).forward is not nn.Module.forward or "forward" in vars(module)
    halves = next((pair for pair in HALVES if all(callable(getattr(module, name, None)) for name in pair)), None)
    if has_forward and not (hints.call or hints.example) and _unpacks_a_pair(module):
        return replace(hints, call=_as_a_pair)
    if has_forward or hints.call or not halves:
        return hints
    encodes, decodes = (_arguments(getattr(module, name)) for name in halves)
    inputs = [[name for name in each if not SIDE_INPUT.search(name)] for each in (encodes, decodes)]
    if not inputs[0] or len(inputs[1]) < 2:
        return hints
    target, memory = sorted(inputs[1][:2], key=lambda name: bool(MEMORY(name)))
    masks = {
        (half, name): each.replace(name=name if half or OF_SOURCE(name) else f"source_{name}")
        for half, own in enumerate((encodes, decodes))
        for name, each in own.items()
        if name not in (inputs[0][:1], (target, memory))[half] and each.default in (each.empty, None)
    }
    head = next((name for name in HEADS if callable(getattr(module, name, None))), None)
    return replace(hints, call=EncodeDecode(halves, head, inputs[0][0], memory, target, masks))


def _as_a_pair(module: nn.Module, source: Any, target: Any) -> Any:
    return module((source, target))


def _unpacks_a_pair(module: nn.Module) -> bool:
    """Whether `forward` has one argument and says `source, target = batch`, with token ids to look up."""
    names, code = list(signature_of(module)), getattr(module.forward, "__code__", None)
    if len(names) != 1 or not code or not any(isinstance(each, nn.Embedding) for each in module.modules()):
        return False
    steps = itertools.pairwise(dis.get_instructions(code))
    return any((one.argval, other.opname, other.argval) == (names[0], "UNPACK_SEQUENCE", 2) for one, other in steps)


def _arguments(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: each for name, each in signature_of(function).items() if each.kind is not each.POSITIONAL_ONLY}

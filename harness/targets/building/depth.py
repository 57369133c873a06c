"""Tell whether fewer layers still show all that a model's own number of them does."""

import contextlib
from collections import defaultdict

from torch import nn

from ...calling.calls import Uncallable, find_calls
from ...calling.hints import Hints
from ...tracing.borrow import borrow
from ...tracing.depth import settings_of
from ...tracing.graph import Node
from ...tracing.ops import REFUSALS, mapped
from ...tracing.trace import traced


def kinds_of_layer(module: nn.Module) -> set[object] | None:
    """Layers are of one kind if they make the same calls and hold the same settings. None if it cannot be called."""
    lists = [(path, each) for path, each in module.named_modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    layers = {f"{path}.{name}.".lstrip("."): layer for path, each in lists for name, layer in each.named_children()}
    calls = defaultdict[str, set[object]](set)
    with contextlib.suppress(Uncallable, *REFUSALS), borrow(module) as borrowed:
        convention = next(find_calls(borrowed, Hints()))[0]
        for node in traced(borrowed, convention, convention.case()).nodes:
            if node.streams and (layer := next(filter(f"{node.place.path}.".startswith, layers), None)):
                calls[layer].add(_call(node))
        outermost = [path for path in layers if next(filter(path.startswith, layers)) == path]
        settings = {
            layer: own
            for _, each in lists
            for layer, own in zip(each.children(), settings_of([*each.children()]), strict=True)
        }
        return {(frozenset(calls[path]), settings[layers[path]]) for path in outermost}
    return None


def _call(node: Node) -> object:
    """Which expert gets how many tokens is the input's matter, so whole numbers do not count."""
    arguments = mapped((node.args, node.kwargs), Node, lambda each: ...)
    constants = [each.value.tolist() for each in node.parents if not (each.streams or each.is_real or each.weighty)]
    return node.op, node.place.line, repr(mapped(arguments, int, lambda each: each is True)), repr(constants)

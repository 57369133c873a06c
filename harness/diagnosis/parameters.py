"""Parameters that are hidden, shared, never used, or built anew on every call."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from torch import nn

from ..core.causes import Cause, Finding, Place
from ..core.weights import members, unregistered
from ..tracing.borrow import Borrowed
from ..tracing.trace import Trace, ancestors
from .stages import Explained, common_path

UNREGISTERED = Cause(
    "parameters.unregistered",
    "{} and the parameters beside it are kept in a plain list or dict, where no optimiser finds them.",
    "They should be among `parameters()`, so that they are trained, moved and saved.",
    "Use `nn.ModuleList` or `nn.ParameterList`.",
)
SHARED = Cause(
    "parameters.shared",
    "{}.",
    "Every projection, norm and layer should have weights of its own, and use them once.",
    "Build a new module for each use (`[layer] * n` repeats one), and call each in its own place.",
    explains=("parameters.unused", "unchecked.unreadable"),
)
UNUSED = Cause(
    "parameters.unused",
    "The output does not depend on {}.",
    "Every parameter should take part in the forward pass.",
    "Call the module that was left out and use its result, or remove it.",
    explains=("unchecked.unreadable", "attention.other-shape"),
)
SPARE = Cause(
    "parameters.spare",
    "The output that was checked does not use {}.",
    "That is usual for a second head, an optional embedding or a layer that was only copied from.",
    "Nothing to change, if it is used elsewhere.",
    "note",
)
TRANSIENT = Cause(
    "parameters.built-in-forward",
    "A module is built inside `forward`, so its weights are new on every call and never trained.",
    "Modules should be built once.",
    "Build it in `__init__`.",
    explains=("dropout.in-eval", "call.state-kept"),
)


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def hidden(borrowed: Borrowed) -> Iterator[Finding]:
    if names := unregistered(borrowed.module):
        evidence = f"Observed: `parameters()` lacks {len(names)} of them."
        yield UNREGISTERED.seen(f"`{names[0]}`", evidence, [Place(common_path([_owner(name) for name in names]))])


def built_in_forward(borrowed: Borrowed, trace: Trace) -> Iterator[Finding]:
    for node in ancestors([trace.output]):
        if any(
            each.parameter is not None and each.tracked and id(each.parameter) not in borrowed.paths
            for each in node.parents
        ):
            yield TRANSIENT.seen(
                "", f"Observed: `{node.op}` uses a parameter that the module does not hold.", [node.place]
            )


def shared(stages: list[Explained]) -> Iterator[Finding]:
    seen: dict[int, str] = {}
    for stage in (stage for stage in stages if stage.fit is None or stage.holds):  # otherwise roles are a guess
        for part, slot in stage.slots.items():
            role = f"{stage.name}.{part}"
            if slot and (other := seen.setdefault(slot.start, role)) != role:
                finding = stage.finding(
                    SHARED, f"One weight serves as {other} and as {role}", "Observed: both are the same memory."
                )
                finding.picture = None
                yield finding


def idle_parameters(borrowed: Borrowed, trace: Trace) -> dict[str, nn.Parameter]:
    used = {node.parameter.data_ptr() for node in ancestors([trace.output]) if node.parameter is not None}
    return {
        borrowed.paths[id(each)]: each for each in borrowed.parameters if each.data_ptr() not in used and each.numel()
    }


def unused(
    borrowed: Borrowed, trace: Trace, stages: list[Explained], has_ends: bool, one_table: bool
) -> Iterator[Finding]:
    """`one_table` says that source and target are looked up in the same embedding."""
    idle, parts = idle_parameters(borrowed, trace), members(borrowed.module)
    touched = {id(node.parameter) for node in trace.nodes}
    sublayers = [stage for stage in stages if stage.part != "norm"]
    layers = {common_path([a.path, b.path]) for a, b in pairwise(sublayers) if a.attends and b.part == "ff"} - {""}
    layer_types = {type(parts[path]) for path in layers if path in parts}
    busy = {
        prefix for name, p in parts.items() if isinstance(p, nn.Parameter) and name not in idle for prefix in _up(name)
    }

    def is_spare(name: str) -> bool:
        path = next(prefix for prefix in _up(name) if prefix not in busy and prefix in parts)
        part = parts[path]  # the largest that is idle throughout
        if type(part) in layer_types and not path.rpartition(".")[2].isdigit() and id(idle[name]) not in touched:
            return True
        if not has_ends or layers & set(_up(name)):
            return False
        if not isinstance(part, nn.Module):
            return True
        is_norm = all(parameter.ndim == 1 for parameter in part.parameters())
        holds_layers = any(type(each) in layer_types for each in part.modules())
        return not (is_norm or holds_layers or (one_table and isinstance(part, nn.Embedding)))

    spare = [name for name in idle if is_spare(name)]
    for cause, names in ((UNUSED, [name for name in idle if name not in spare]), (SPARE, spare)):
        if names:
            evidence = "Observed: no path leads from there to the output."
            yield cause.seen(_listed(names), evidence, dict.fromkeys(Place(_owner(name)) for name in names))


def _up(name: str) -> list[str]:
    """a, a.b, a.b.c"""
    return list(accumulate(name.split("."), "{}.{}".format))

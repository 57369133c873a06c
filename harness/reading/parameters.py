"""Parameters that are hidden, shared, never used, or built anew on every call."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from ..calling.hints import submodules
from ..calling.search import SIDE_INPUT, signature_of
from ..core.case import Case
from ..core.causes import Cause, Finding, Place, design
from ..core.weights import members, unregistered
from ..tracing.borrow import Borrowed, training
from ..tracing.graph import Node, ancestors
from ..tracing.ops import REFUSALS
from ..tracing.trace import Trace, traced
from .parts.feedforward.experts_cut import CHOICES
from .parts.part import Deviation, Part, Sort, common_path
from .parts.positions.causes import LEFT_BEHIND
from .wiring.reading import Reading
from .wiring.wiring import Wiring

MATRICES = {f"{name}.weight" for name in ("q", "k", "v", "out", "in", "gate", "up")} | {"weight"}
ATTENDS = re.compile("attention|attn", re.IGNORECASE).search
UNREGISTERED = Cause(
    "parameters.unregistered",
    "{A layer} and the parameters beside it are kept in a plain list or dict, where no optimiser finds them.",
    "They should be among `parameters()`, so that they are trained, moved and saved.",
    "Use `nn.ModuleList` or `nn.ParameterList`.",
    local=True,
)
SHARED = Cause(
    "parameters.shared",
    "{One weight serves in two places}.",
    "Every projection, norm and layer should have weights of its own, and use them once.",
    "Build a new module for each use (`[layer] * n` repeats one), and call each in its own place.",
    explains=("parameters.unused", "unchecked.unreadable"),
    local=True,
)
LOOPED = design("wiring.layers-shared", "A list of layers is run several times, with the same weights.")
UNUSED = Cause(
    "parameters.unused",
    "The output does not depend on {some parameters}.",
    "Every parameter should take part in the forward pass.",
    "Call the module that was left out and use its result, or remove it.",
    explains=("unchecked.unreadable", "attention.other-shape"),
    local=True,
)
SPARE = Cause(
    "parameters.spare",
    "The output that was checked does not use {some parameters}.",
    "That is usual for a second head, an optional embedding or a layer that was only copied from.",
    "Nothing to change, if it is used elsewhere.",
    "note",
)
NEVER_RAN = Cause(
    "unchecked.layers-never-ran",
    "The layers in {a second tower} did not run, so only a part of the model was checked.",
    "A pass should cover every layer.",
    "Check that part alone, or pass a call that uses it as `example=(args, kwargs)`.",
    "note",
    blocks=True,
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


def shared(borrowed: Borrowed, wiring: Wiring) -> Iterator[Finding]:
    """Among the projections and the norms of the main path. A bias by distance is shared on purpose."""
    seen: dict[int, tuple[Part, str]] = {}
    again = looped(borrowed, wiring)
    yield from (part.finding(Deviation(LOOPED), wiring.roles[part]) for part in again[:1])
    sure = [part for part in wiring.parts if not (wiring.unreadable and part.sort is Sort.FF) and part not in again]
    for part in (part for part in sure if part.found.is_whole):  # otherwise roles are a guess
        for name, slot in part.slots.items():
            role = f"{wiring.roles[part]}.{name}"
            first, other = seen.setdefault(slot.start, (part, role)) if name in MATRICES else (part, role)
            if other != role and (not wiring.unreadable or _follows(part, first)):
                detail, evidence = f"One weight serves as {other} and as {role}", "Observed: both are the same memory."
                yield part.finding(Deviation(SHARED, detail, evidence=evidence), wiring.roles[part])


def _follows(later: Part, earlier: Part) -> bool:
    """If not, one module may serve two streams side by side."""
    return earlier.cut.nodes[-1] in ancestors(later.cut.nodes)


def looped(borrowed: Borrowed, wiring: Wiring) -> list[Part]:
    """The later runs of layers that stand in a list once. `[layer] * n`, or one layer in no list, is the known slip."""
    modules = [*borrowed.module.named_modules(remove_duplicate=False)]
    counts = Counter(each for _, each in modules)
    listed = {each for holder in counts if isinstance(holder, nn.ModuleList) for each in holder if counts[each] == 1}
    homes = [path for path, each in modules if each in listed]
    return [each for home in homes for each in _later_runs([part for part in wiring.parts if home in _up(part.path)])]


def _later_runs(parts: list[Part]) -> list[Part]:
    """Of one whole layer, if these are nothing else."""
    weights = [[slot.start for name, slot in part.slots.items() if name in MATRICES] for part in parts]
    for size in range(2, len(parts) // 2 + 1):
        is_layer = {Sort.SELF, Sort.FF} <= {part.sort for part in parts[:size]}
        if is_layer and weights == weights[:size] * (len(parts) // size):
            return parts[size:]
    return []


def table_left_behind(borrowed: Borrowed, trace: Trace) -> Iterator[Finding]:
    read = {node.value.data_ptr() for node in ancestors([trace.output]) if not node.op}
    for module in submodules(borrowed.module):
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1 and value.data_ptr() in read:
                yield LEFT_BEHIND.seen(f"`{name}`", "", [Place(borrowed.paths[id(module)])])


def idle_parameters(borrowed: Borrowed, trace: Trace) -> dict[str, nn.Parameter]:
    used = {node.parameter.data_ptr() for node in ancestors([trace.output]) if node.parameter is not None}
    return {
        borrowed.paths[id(each)]: each for each in borrowed.parameters if each.data_ptr() not in used and each.numel()
    }


def _idle_in_training(borrowed: Borrowed, reading: Reading) -> dict[str, nn.Parameter] | None:
    """The weights of a router's noise serve only there."""
    with contextlib.suppress(*REFUSALS), training(borrowed):
        return idle_parameters(borrowed, traced(borrowed, reading.convention, reading.whole.case, fresh=False))
    return None


def _idle_in_every_output(borrowed: Borrowed, reading: Reading) -> dict[str, nn.Parameter]:
    """A pooled vector is often returned beside the sequence, and an unknown layout may return a second sequence."""
    axes = 3 if reading.wiring and reading.wiring.unreadable else 2  # a layer that only fills a cache does not count

    def everything(case: Case) -> Tensor:
        return torch.cat([each.flatten() for each in reading.convention.outputs(case) if each.ndim <= axes] or [case.x])

    return idle_parameters(borrowed, traced(borrowed, everything, reading.whole.case))


def _of_an_empty_stream(reading: Reading) -> list[Node]:
    """A layer over two streams is read with one at a time."""
    return [node for node in reading.whole.nodes if reading.convention.is_recorded and not node.size]


def unused(borrowed: Borrowed, reading: Reading) -> Iterator[Finding]:
    trace, parts = reading.whole, members(borrowed.module)
    live = [part for part in reading.parts if reading.wiring and reading.wiring.graph.is_live(part)]
    judged = live if reading.wiring and reading.wiring.unreadable else reading.parts  # the wiring names a lost result
    held = {id(each) for part in judged for slot in part.slots.values() for each in slot.parameters}
    held |= {id(node.parameter) for node in ancestors(_of_an_empty_stream(reading))}
    idle = {name: each for name, each in idle_parameters(borrowed, trace).items() if id(each) not in held}
    in_training = _idle_in_training(borrowed, reading) if idle else None
    idle = {name: each for name, each in idle.items() if in_training is None or name in in_training}
    touched = {id(node.parameter) for node in trace.nodes}
    tables = [p.parameter for front in reading.fronts.values() for p in front.start.parents if p.parameter is not None]
    one_table = len(set(map(id, tables))) < len(tables)  # source and target are looked up in the same embedding
    # What is not understood may need its parameters for other inputs.
    chooses = any(node.op in CHOICES and node.streams and not node.is_real for node in trace.nodes)
    doubtful = not all(part.found.is_whole for part in live) or (chooses and not reading.is_whole)
    sublayers = [part for part in reading.parts if part.sort is not Sort.NORM]
    layers = {common_path([a.path, b.path]) for a, b in pairwise(sublayers) if a.attends and b.sort is Sort.FF} - {""}
    layer_types = {type(parts[path]) for path in layers if path in parts}
    busy = {
        prefix for name, p in parts.items() if isinstance(p, nn.Parameter) and name not in idle for prefix in _up(name)
    }

    def is_spare(name: str) -> bool:
        path = next(prefix for prefix in _up(name) if prefix not in busy and prefix in parts)
        part = parts[path]  # the largest that is idle throughout
        if type(part) in layer_types and not path.rpartition(".")[2].isdigit() and id(idle[name]) not in touched:
            return True
        if doubtful or not reading.parts or (id(idle[name]) not in touched and _awaits_an_argument(parts, path)):
            return True
        if not reading.ends or layers & set(_up(name)):
            return False
        if not isinstance(part, nn.Module):
            return True
        is_norm = all(parameter.ndim == 1 for parameter in part.parameters())
        holds_layers = any(type(each) in layer_types for each in part.modules())
        return not (is_norm or holds_layers or (one_table and isinstance(part, nn.Embedding)))

    nowhere = _idle_in_every_output(borrowed, reading) if idle and (reading.ends or not reading.is_whole) else idle
    spare = [name for name in idle if name not in nowhere or is_spare(name)]
    yield from never_ran(spare, parts)
    for cause, names in ((UNUSED, [name for name in idle if name not in spare]), (SPARE, spare)):
        if names:
            evidence = "Observed: no path leads from there to the output."
            yield cause.seen(_listed(names), evidence, dict.fromkeys(Place(_owner(name)) for name in names))


def never_ran(idle: Collection[str], parts: Mapping[str, object]) -> Iterator[Finding]:
    """Of the lists of layers that are idle throughout."""
    stacks = {path: each for path, each in parts.items() if isinstance(each, nn.ModuleList | nn.Sequential) and path}
    towers = [
        path
        for path, stack in stacks.items()
        if {name for name, _ in stack.named_parameters(path)} <= {*idle}
        and any(ATTENDS(type(each).__name__) for layer in stack for each in layer.modules() if each is not layer)
    ]
    if towers:
        yield NEVER_RAN.seen(_listed(towers), "Observed: no call that was found runs them.", map(Place, towers))


def _awaits_an_argument(parts: Mapping[str, object], path: str) -> bool:
    """Whether its owner's `forward` names it, and takes an optional input such as a condition."""
    owner, _, name = path.rpartition(".")
    forward = getattr(parts.get(owner), "forward", None)
    if not (forward and name in getattr(getattr(forward, "__code__", None), "co_names", ())):
        return False
    return any(each.default is None and not SIDE_INPUT.search(own) for own, each in signature_of(forward).items())


def _up(name: str) -> list[str]:
    """a, a.b, a.b.c"""
    return list(accumulate(name.split("."), "{}.{}".format))

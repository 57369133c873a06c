"""Find how a module's cache is driven, by trying the protocols that its signatures allow."""

import contextlib
import copy
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...calling.convention import NONE, SEQUENCE_FIRST, Convention, Filler, Source
from ...core.case import Case
from ...core.clause import NotRun
from ...tracing.ops import REFUSALS, describe, leaves
from ...tracing.state import containers_of, held
from . import names
from .cache import IS_FIRST, OFFSET, RANGE, RANGES, Form, Protocol, resets
from .cache_runs import Fed, expected_of, fed
from .passes import Passes, same

PROBE = (3, 1, 1)
STEP = names.pattern(r"decode|step|forward|infer|cache")
MEMORY = names.pattern(r"^mem|^enc|context")


@dataclass(frozen=True)
class Found:
    protocol: Protocol
    chunks: tuple[int, ...]  # of the run by which it was chosen
    run: Fed
    doubt: str  # why a difference may be the fault of the call, not of the cache


def has_cache(passes: Passes) -> bool:
    return next(_bases(passes), None) is not None


def at_a_batch_that_works(passes: Passes) -> Passes:
    """Many caches are written for one row."""

    def works(each: Passes) -> bool:
        try:
            return not find_cache(each).doubt
        except REFUSALS:
            return False

    one_row = replace(passes, whole=replace(passes.whole, sizes=replace(passes.whole.sizes, batch=1)))
    return one_row if passes.batch > 1 and works(one_row) else passes


def find_cache(passes: Passes) -> Found:
    """The first protocol that reproduces the full pass or, failing that, the one that tells the module most."""
    if passes.singly:
        return _search(passes, (1, 1, 1))
    try:
        return _search(passes, PROBE)
    except NotRun:
        with contextlib.suppress(NotRun):  # single tokens may be what it fails on
            if (found := _search(passes, (3, 2))).run.holds:
                return found
        raise


def _search(passes: Passes, chunks: tuple[int, ...]) -> Found:
    case = passes.case(sum(chunks))
    expected = expected_of(passes, case, chunks)
    working: list[tuple[Protocol, Fed]] = []
    errors = []
    for base in _bases(passes):
        if any(protocol.convention is base.convention and not protocol.is_guess for protocol, _ in working):
            continue
        for protocol in _variants(passes, base, case, chunks[0]):
            try:
                run = fed(passes, protocol, case, chunks, expected)
                if _remembers(passes, protocol, case, chunks, run):
                    working.append((protocol, run))
                    if run.holds:
                        return Found(protocol, chunks, run, _doubt(passes, protocol, run))
            except REFUSALS as error:
                errors.append(f"a cached step fails with {describe(error)}")
    if not working:
        raise NotRun([*errors, "no call was found whose output depends on what was cached"][0])
    protocol, run = max(working, key=lambda each: (each[1].right > 0, len(each[0].positions), each[1].right))
    return Found(protocol, chunks, run, _doubt(passes, protocol, run))


def _bases(passes: Passes) -> Iterator[Protocol]:
    """Each function that takes a cache, with each kind of empty cache."""
    module = passes.borrowed.module
    for convention in _functions(passes):
        free = _free(convention)
        flags = tuple(name for name, p in free.items() if names.is_flag(p) and names.CACHE_FLAG(name))
        base = Protocol(module, convention, flags)
        for holder in (holders := _holders(free)):
            yield from _with_empty_caches(base, free[holder])
        says_so = flags or names.methods(module, names.SET_UP) or resets(module)
        if not holders and (says_so or (_counters(free) and _keeps_its_inputs(passes))):
            yield base


def _keeps_its_inputs(passes: Passes) -> bool:
    """Whether a call leaves values of its input in a tensor that the module holds, under whatever name."""
    module, kept = passes.borrowed.module, []
    for seed in 0, 1:
        if passes.runs(passes.case(passes.whole.sizes.length, seed)):
            tensors = (each for each in held(containers_of(module), Tensor) if not isinstance(each, nn.Parameter))
            kept.append([each.clone() for each in tensors if not _are_shares(each)])
    return len(kept) == 2 and any(not one.equal(other) for one, other in zip(*kept, strict=False))


def _are_shares(tensor: Tensor) -> bool:
    """Attention weights are often kept for a picture."""
    return tensor.is_floating_point() and tensor.ndim > 2 and torch.allclose(tensor.sum(-1), tensor.new_ones(()))


def _functions(passes: Passes) -> Iterator[Convention]:
    """`forward`, and then any method such as `decode` that takes a cache."""
    yield passes.direct
    module = passes.borrowed.module
    for name in names.methods(module, STEP):
        parameters = names.named_parameters(getattr(module, name))
        if _holders(parameters) and not names.pattern("generat|greedy|beam|prepare|^(get|set|init|re)")(name):
            yield _method(passes, getattr(module, name), parameters)


def _method(passes: Passes, function: Callable[..., Any], parameters: dict[str, inspect.Parameter]) -> Convention:
    direct = passes.direct
    arguments: dict[str, Source] = {name: each for name, each in direct.arguments.items() if name in parameters}
    for name, parameter in parameters.items():
        if name in arguments or parameter.default is not parameter.empty:
            continue
        if MEMORY(name) and hasattr(passes.borrowed.module, "encode"):
            arguments[name] = Filler(partial(_encoded, passes.borrowed.module, direct))
        else:
            arguments[name] = NONE if "x" in arguments.values() or names.CACHE(name) else "x"
    return replace(direct, function=function, parameters=parameters, arguments=arguments)


def _encoded(module: Any, direct: Convention, case: Case) -> Any:
    """`encode` is given the source, and the masks that it shares with `forward`."""
    source = case.inputs["memory"]
    if "memory" in case.padding and "memory" in direct.pad_ids:
        source = source.masked_fill(case.padding["memory"], direct.pad_ids["memory"])
    masks = {name: each(case) for name, each in direct.channels.items() if each.site == "source"}
    if not masks.keys() <= names.named_parameters(module.encode).keys():
        raise NotRun("`encode` takes other masks than `forward`")
    return module.encode(source.transpose(0, 1) if direct.layout == SEQUENCE_FIRST else source, **masks)


def _free(convention: Convention) -> dict[str, inspect.Parameter]:
    taken = {*convention.streams, *convention.channels}
    return {name: parameter for name, parameter in convention.parameters.items() if name not in taken}


def _holders(free: Mapping[str, inspect.Parameter]) -> list[str]:
    other = names.pattern("hidden|mask|size|layer_(idx|id)")
    named = [name for name in free if names.CACHE(name) and not names.POSITION(name) and not other(name)]
    return [name for name in named if not names.is_flag(free[name])]


def _counters(free: Mapping[str, inspect.Parameter]) -> list[str]:
    def counts(p: inspect.Parameter) -> bool:
        starts_at_zero = type(p.default) is int and p.default == 0 and not names.pattern("logit|chunk|layer")(p.name)
        return bool(names.POSITION(p.name) or starts_at_zero) and not names.is_flag(p)

    return [name for name, parameter in free.items() if counts(parameter) and "max" not in name]


def _with_empty_caches(base: Protocol, holder: inspect.Parameter) -> Iterator[Protocol]:
    module, depth = base.module, names.depth_of(base.module)

    def starting_from(empty: Callable[[Case], Any], is_guess: bool = False) -> Protocol:
        return replace(base, holder=holder.name, empty=empty, is_guess=is_guess)

    def one(maker: Callable[..., Any], case: Case) -> Any:
        return names.sized_call(maker, module, len(case.x), case.sizes.length)

    def one_per_layer(maker: Callable[..., Any], case: Case) -> list[Any]:
        return [one(maker, case) for _ in range(depth)]

    for name in names.methods(module, names.NEW_CACHE):
        yield starting_from(partial(one, getattr(module, name)))
    yield starting_from(lambda case: None)
    classes = _cache_classes(base.convention.function, holder)
    for kind, make in itertools.product(classes, (one, one_per_layer)):
        yield starting_from(partial(make, kind), len(classes) > 1 and kind.__name__ not in str(holder.annotation))
    containers: list[Any] = [{}, [], [None] * depth, [{} for _ in range(depth)], [[] for _ in range(depth)]]
    for plain in containers:
        yield starting_from(partial(lambda plain, case: copy.deepcopy(plain), plain))


def _cache_classes(function: Any, holder: inspect.Parameter) -> list[type]:
    """Those that the module's own file can name, or else those of the files beside it or of its base classes."""
    home = getattr(getattr(function, "forward", function), "__module__", "")
    beside = [name for name in list(sys.modules) if "." in home and name.rpartition(".")[0] == home.rpartition(".")[0]]
    inherited = [each.__module__ for each in type(function).__mro__]
    for files in ([home], beside, inherited):
        visible = [value for file in files for value in getattr(sys.modules.get(file), "__dict__", {}).values()]
        classes = [each for each in visible if isinstance(each, type) and names.pattern("cache$")(each.__name__)]
        if classes:
            return sorted(dict.fromkeys(classes), key=lambda each: each.__name__ not in str(holder.annotation))[:3]
    return []


def position_choices(free: Mapping[str, inspect.Parameter]) -> list[dict[str, Form]]:
    """No positions, each argument in each form, and all of them in their likeliest forms."""

    def forms(name: str) -> tuple[Form, ...]:
        if type(free[name].default) is int or names.pattern("start|offset|len")(name):
            return (OFFSET,)
        return (RANGES, RANGE) if name.endswith("ids") else (RANGE, RANGES, OFFSET)

    counters = _counters(free)
    singly = [{name: form} for name in counters for form in forms(name)]
    together = [{name: forms(name)[0] for name in counters}] * (len(counters) > 1)
    first = {name: IS_FIRST for name, p in free.items() if names.FIRST_STEP(name) and names.is_flag(p)}
    return [first | choice for choice in [{}, *singly, *together]]


def _variants(passes: Passes, base: Protocol, case: Case, length: int) -> Iterator[Protocol]:
    """Those whose first call runs."""
    for positions in position_choices(_free(base.convention)):
        protocol = replace(base, positions=positions)
        try:
            passes.borrowed.reset()
            protocol.begin(case)
            _, caches = next(protocol.steps(case, [length]))
        except REFUSALS:
            continue
        for pick, whole in itertools.product(range(len(caches)), (False, True)):
            yield replace(protocol, pick=pick, whole=whole)


def _remembers(passes: Passes, protocol: Protocol, case: Case, chunks: tuple[int, ...], run: Fed) -> bool:
    """Whether the last step used the cache at all. An argument that is ignored would pass or fail for nothing."""
    if protocol.whole:
        return any(len(each.queries) == chunks[-1] for each in run.heard)
    if "memory" not in case.inputs and any(len(each.keys) > chunks[-1] for each in run.heard):
        return True
    if protocol.holder and _holds_values(run):  # it is a cache, whether or not it is read
        return True
    other = passes.case(case.sizes.length, seed=1).x
    other[:, -chunks[-1] :] = case.x[:, -chunks[-1] :]
    return not same(fed(passes, protocol, case.with_inputs(x=other), chunks, run.outputs).outputs[-1], run.outputs[-1])


def _holds_values(run: Fed) -> bool:
    kept = [each for each in leaves([run.cache, getattr(run.cache, "__dict__", ())]) if each.is_floating_point()]
    newest = [each.values[-1] for each in run.heard if each.values is not None]
    return any(torch.isin(values, tensor).all() for values in newest for tensor in kept)


def _doubt(passes: Passes, protocol: Protocol, run: Fed) -> str:
    convention = protocol.convention
    case = passes.case(sum(PROBE))
    for name, source in convention.arguments.items():
        is_ours = name in protocol.arguments or MEMORY(name)
        if isinstance(source, Filler) and not is_ours and (source.size_bound or _is_tensor(source, case)):
            return f"`{name}` may have to follow the position"
    if protocol.is_guess and not run.holds:
        return "it may take another class of cache"
    others = [name for name in _holders(_free(convention)) if name != protocol.holder]
    if others and not run.holds and all(len(each.keys) == len(each.queries) for each in run.heard):
        return f"`{protocol.holder}` is not read, and `{others[0]}` may be the cache"
    if passes.unread_masks and not convention.tokens:
        return f"`{passes.unread_masks[0]}` was not understood"
    counters = [name for name, value in getattr(run.cache, "__dict__", {}).items() if type(value) is int and value == 0]
    if not run.holds and (idle := list(filter(names.POSITION, counters))):
        return f"the caller may have to advance the cache's `{idle[0]}`"
    return ""


def _is_tensor(filler: Filler, case: Case) -> bool:
    return any(True for _ in leaves(filler.make(case)))

"""A full pass for modules that need a set-up call, positions or a cache, or that return one position unless asked."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...calling.convention import Convention, Filler
from ...calling.hints import Hints, likely_widths
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS, Widen, invoke_users_code, leaves
from ...tracing.state import exchange
from . import names
from .at_once import AtOnce
from .cache import Form, empty_cache, resets, set_up_cache
from .cache_search import position_choices
from .passes import Passes, same

BATCH, LENGTH = 2, 3
Extras = dict[str, Callable[[Tensor], Any]]  # further arguments, each made from the input
THE_MODULE = inspect.Parameter("the_module", inspect.Parameter.POSITIONAL_ONLY)
ALL_POSITIONS = names.pattern(r"last|(^|_)(all|full)(_|$)|logits")


@dataclass(frozen=True)
class FullPass:
    """To be used as `call=`. It has the signature of `forward`, without the arguments that it fills."""

    borrowed: Borrowed
    positions: Mapping[str, Form] = field(default_factory=dict)
    extras: Extras = field(default_factory=dict)
    singly: bool = False  # the module takes one token at a time
    at_once: bool = False  # and yet computes the same from all of them

    @property
    def __signature__(self) -> inspect.Signature:
        everything = inspect.signature(self.borrowed.module.forward).parameters
        kept = [p for name, p in everything.items() if name not in self.positions and name not in self.extras]
        return inspect.Signature([THE_MODULE, *kept])

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(list(self.__signature__.parameters)[1:], args, strict=False)) | kwargs
        name, x = next((name, value) for name, value in given.items() if isinstance(value, Tensor))
        batch, length = x.shape[:2]
        if self.positions or resets(module) or names.methods(module, names.SET_UP):
            self._forget()
            empty_cache(module)
            set_up_cache(module, batch, length)

        def call(start: int, stop: int) -> Any:
            values = {each: form(start, stop, batch) for each, form in self.positions.items()}
            values |= {each: make(x) for each, make in self.extras.items()}
            return module(**given | values | ({name: x[:, start:stop]} if stop - start < length else {}))

        if self.at_once:
            with AtOnce(length):
                return call(0, length)
        if not self.singly:
            return call(0, length)
        return torch.stack([_output(call(start, start + 1)).reshape(batch, -1) for start in range(length)], 1)

    def _forget(self) -> None:
        """A cache that an earlier pass wrote into is part of that pass's graph, so a detached copy takes its place."""
        attributes = self.borrowed.attributes
        attributes.restore()
        written = [each for each in attributes.originals if each.grad_fn]
        exchange(attributes.containers, {id(each): each.detach().clone() for each in written})


@dataclass(frozen=True)
class Inner:
    """To be used as `call=`, for a wrapper whose own `forward` returns only the loss."""

    network: nn.Module

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.Signature([THE_MODULE, *inspect.signature(self.network.forward).parameters.values()])

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)


def prepared(borrowed: Borrowed, hints: Hints) -> Hints:
    """Hints under which such a module makes a full pass. Any other module's hints stay as they are."""
    module = borrowed.module
    if hints.call or hints.example or hints.recorded:
        return hints
    ids = torch.ones(BATCH, LENGTH, dtype=torch.long).cumsum(1)
    if network := _wrapped(borrowed, ids):
        return replace(hints, call=Inner(network))
    if not (candidates := list(_candidates(borrowed))):
        return hints
    for x in (ids, ids[..., None] * torch.linspace(-1, 1, likely_widths(module)[0])):
        plain = _length(borrowed, module, x)
        if plain == LENGTH and not (resets(module) and _keeps_state(borrowed, x)):
            break
        for candidate in candidates:
            guessed = candidate.extras.keys() - block_masks(module).keys()
            has_source = guessed and not plain and not candidate.positions  # labels may pass for a target
            if not has_source and _length(borrowed, partial(candidate, module), x) == LENGTH:
                return replace(hints, call=_at_once_if_the_same(candidate, x))
    borrowed.reset()
    return hints


def _at_once_if_the_same(stepwise: FullPass, x: Tensor) -> FullPass:
    if not stepwise.singly:
        return stepwise
    at_once, borrowed = replace(stepwise, at_once=True), stepwise.borrowed
    longer = torch.cat([x, x.flip(1), x], 1)
    with contextlib.suppress(*REFUSALS), Widen(), torch.no_grad():
        if same(*(_output(invoke_users_code(each, borrowed.module, longer)) for each in (at_once, stepwise))):
            return at_once
    return stepwise


def _wrapped(borrowed: Borrowed, ids: Tensor) -> nn.Module | None:
    """The one part that holds every parameter, if the module makes a single number of that part's logits."""
    count = len(list(borrowed.module.parameters()))
    for child in borrowed.module.children():
        if len(list(child.parameters())) == count and _returned(borrowed, borrowed.module, ids) == [()]:
            return child if _length(borrowed, child, ids) == LENGTH else None
    return None


def _candidates(borrowed: Borrowed) -> Iterator[FullPass]:
    module = borrowed.module
    blocks = block_masks(module)
    free = dict([each for each in names.named_parameters(module.forward).items() if each[0] not in blocks][1:])
    choices = position_choices(free)[1:]
    if names.methods(module, names.SET_UP) or blocks:  # without positions, such a module may run and yet be wrong
        choices.append({})
    elif resets(module):
        choices.insert(0, {})
    for positions in choices:
        yield FullPass(borrowed, positions, blocks)
    flags = {name: p.default for name, p in free.items() if ALL_POSITIONS(name) and type(p.default) in (bool, int)}
    extras: list[Extras] = [{name: partial(_other_than, default)} for name, default in flags.items()]
    labels: list[Extras] = [{name: _labels} for name in free if names.LABELS(name)]
    extras += [*labels, *(flag | each for flag in extras for each in labels)]
    for positions, extra in itertools.product([{}, *choices], extras):
        yield FullPass(borrowed, positions, extra)
    for positions in filter(None, choices):
        if any(free[name].default is inspect.Parameter.empty for name in positions):
            yield FullPass(borrowed, positions, singly=True)


def block_masks(module: nn.Module) -> dict[str, Callable[[Any], Any]]:
    """A causal one for each argument that requires a mask of `flex_attention`."""
    parameters = names.named_parameters(module.forward).items()
    wanted = [name for name, p in parameters if "BlockMask" in str(p.annotation) and p.default is p.empty]
    return dict.fromkeys(wanted, _causal_blocks)


def _causal_blocks(given: Any) -> Any:
    """One block, as long as the input: a case, or a tensor."""
    from torch.nn.attention.flex_attention import BlockMask  # slow, and the module has imported it

    one = torch.ones(1, 1, 1, dtype=torch.int32)
    length = getattr(given, "x", given).shape[1]
    sizes: dict[str, Any] = {"BLOCK_SIZE": max(length, 128), "seq_lengths": (length, length)}
    return BlockMask.from_kv_blocks(one, one[None] - 1, mask_mod=lambda row, head, query, key: query >= key, **sizes)


def _output(result: Any) -> Tensor:
    output: Tensor = next(tensor for tensor in leaves(result) if tensor.is_floating_point() and tensor.ndim > 1)
    return output


def _other_than(default: int, x: Tensor) -> int:
    """A flag is flipped, and a number of positions to keep becomes 0, which stands for all."""
    return not default if type(default) is bool else 0


def _labels(x: Tensor) -> Tensor:
    return torch.ones(x.shape[:2], dtype=torch.long)


def _returned(borrowed: Borrowed, call: Callable[[Tensor], Any], x: Tensor) -> list[tuple[int, ...]] | None:
    """The shapes of what the call returns, or None if it fails."""
    borrowed.reset()
    try:
        with Widen(), torch.no_grad():
            return [tuple(each.shape) for each in leaves(invoke_users_code(call, x))]
    except REFUSALS:
        return None
    finally:
        borrowed.reset()


def _length(borrowed: Borrowed, call: Callable[[Tensor], Any], x: Tensor) -> int:
    """LENGTH if the call returns every position, 1 if it returns less, and 0 if it fails."""
    if (shapes := _returned(borrowed, call, x)) is None:
        return 0
    outputs = [shape for shape in shapes if len(shape) > 1]
    return LENGTH if outputs and math.prod(outputs[0][:-1]) == BATCH * LENGTH else 1


def _keeps_state(borrowed: Borrowed, x: Tensor) -> bool:
    """Whether a plain call goes on from the one before, as where a cache is always on."""
    borrowed.reset()
    try:
        with Widen(), torch.no_grad():
            once, twice = (_output(invoke_users_code(borrowed.module, x)) for _ in range(2))
    except REFUSALS:
        return True
    return not torch.equal(once, twice)


def passes_of(borrowed: Borrowed, convention: Convention, hints: Hints) -> Passes:
    if "value" in convention.widths:  # a cache serves self-attention
        convention = convention.renamed({"memory": "x", "value": "x"})
    if not isinstance(hints.call, FullPass | Inner):
        return Passes(borrowed, convention, convention)
    parameters = names.named_parameters(borrowed.module.forward)
    direct = replace(convention, function=borrowed.module, parameters=parameters)
    if isinstance(hints.call, Inner):
        inner = replace(convention, function=hints.call.network)
        return Passes(borrowed, convention, inner, replace(direct, arguments={next(iter(parameters)): "x"}))
    direct = direct.given({name: Filler(make) for name, make in block_masks(borrowed.module).items()})
    return Passes(borrowed, convention, direct, singly=hints.call.singly)


def from_a_prompt(passes: Passes) -> Passes:
    """A decoder that may be given a source of vectors generates without one."""
    whole = passes.whole
    sources = [name for name, stream in whole.streams.items() if stream == "memory"]
    if not sources or "memory" in whole.tokens or any(map(whole.is_required, sources)):
        return passes
    return replace(passes, whole=whole.without("memory"), direct=passes.direct.without("memory"), left_source=True)

"""Borrow a module in place and give it back exactly as it was.

A deep copy would be simpler, but many modules cannot be copied, and one that holds a lambda goes on using the
original's weights.
"""

import contextlib
import copy
import io
import random
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..core.oracle import reference_path
from ..core.weights import members, randomise
from .copies import Attributes, OnCpu, copies_of
from .depth import Stack, stood_for
from .exclusive import exclusive, raise_interrupt
from .functions import announcing
from .ops import DEFAULT_EPS, PRETENCE
from .standins import standing_in
from .state import containers_of, exchange, exchanging, held, snapshot
from .wrappers import is_parallel, stand_in, stand_ins, uncompiled, unwrapped

HALVES = (torch.float16, torch.bfloat16)
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState)
USERS_DEFAULT: ContextVar[torch.dtype] = ContextVar("users_default_dtype")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """With gradients, and with torch's random state kept. A module that prints would do so hundreds of times."""
    with (
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        yield


@contextlib.contextmanager
def calm() -> Iterator[None]:
    """Float64, one code path, seeded and silent; afterwards torch's flags and every random state are as before."""
    with exclusive(), contextlib.ExitStack() as stack:
        stack.callback(USERS_DEFAULT.reset, USERS_DEFAULT.set(USERS_DEFAULT.get(torch.get_default_dtype())))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for context in _default_dtype(torch.float64), reference_path(), quiet():
            stack.enter_context(context)
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        yield


@dataclass
class Borrowed:
    module: nn.Module
    paths: dict[int, str]  # by id, of every submodule and parameter
    parameters: list[nn.Parameter]
    frozen: list[nn.Parameter]
    drawn: list[nn.Parameter]  # all but the frozen tables
    rounding: float  # of the coarsest tensor that it came with, if that is coarser than float32
    dtype: torch.dtype  # that most of its weights came in
    dtypes: dict[Tensor, torch.dtype]  # that each parameter came in
    attributes: Attributes
    format_1: bool = False
    stacks: Sequence[Stack] = ()  # whose later layers are left out
    left_out: dict[nn.Parameter, nn.Parameter] = field(
        default_factory=dict
    )  # their real parameters, with a kept one each

    @contextlib.contextmanager
    def at_full_depth(self) -> Iterator[None]:
        """The layers that were left out are back, with the weights of those that stand for them."""
        self.set_depths([len(stack.layers) for stack in self.stacks])
        try:
            yield
        finally:
            self.set_depths([stack.kept for stack in self.stacks])

    def set_depths(self, depths: list[int]) -> None:
        self.attributes.reset()
        for stack, depth in zip(self.stacks, depths, strict=True):
            stack.set_depth(depth)
        self.attributes.keep()

    def randomise(self, seed: int) -> None:
        randomise(self.drawn, seed)

    def pretend_own_dtypes(self) -> None:
        """For code that insists on them. It goes on computing in float64, and is told the dtypes that it came in."""

        def answer(question: str, tensor: Tensor, truth: object) -> object:
            if truth is not torch.float64:
                return truth
            original = self.attributes.originals.get(tensor)
            return self.dtypes.get(tensor, self.dtype) if original is None else original.dtype

        PRETENCE.set(answer)

    def reset(self) -> None:
        """Forget whatever calls have left in the module's attributes, or written into its buffers."""
        raise_interrupt()
        self.attributes.reset()

    @contextlib.contextmanager
    def as_it_came(self, plainly: bool = False) -> Iterator[list[Tensor]]:
        """For one pass, the present weights in the module's own dtypes, on the CPU. It gives the tensors put in.

        `plainly` leaves out every function mode of ours.
        """
        self.reset()
        dtypes = self.dtypes | {each: original.dtype for each, original in self.attributes.originals.items()}
        new = copies_of(dtypes, dtypes.__getitem__)
        new |= {id(each): stand_in(each, new[id(each)]) for each in self.dtypes if isinstance(each, nn.Parameter)}
        for each in self.frozen:
            new[id(each)].requires_grad_(False)
        kernels = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])  # they accept different calls
        with (
            exchanging(self.module, new),
            _default_dtype(USERS_DEFAULT.get()),
            kernels,
            nullcontext() if plainly else OnCpu(),
        ):
            yield list(new.values())


@contextlib.contextmanager
def borrow(module: nn.Module, format_1: bool = False, stacks: Sequence[Stack] = ()) -> Iterator[Borrowed]:
    """The module in eval mode and float64 on the CPU, working on copies of its tensors.

    With `format_1` it computes as in baselines of that format, where an eps that follows the dtype is float64's.
    """
    module = unwrapped(module)
    with calm(), uncompiled(module), stand_ins(module), contextlib.ExitStack() as stack:
        containers = containers_of(module)
        stack.callback(snapshot(containers))
        left_out = stood_for(stacks)
        found = {name: each for name, each in members(module).items() if each not in left_out}
        own: list[Tensor] = [each for each in found.values() if isinstance(each, nn.Parameter) and _has_values(each)]
        plain = [each for each in held(containers, Tensor) if not isinstance(each, nn.Parameter) and _has_values(each)]
        borrowed = _described(module, found, own, plain, Attributes(containers))
        borrowed.format_1, borrowed.stacks, borrowed.left_out = format_1, stacks, left_out
        # torch's rms_norm computes half precision in float32, and takes that eps.
        eps = torch.finfo(torch.float64 if borrowed.dtype == torch.float64 else torch.float32).eps
        stack.callback(DEFAULT_EPS.reset, DEFAULT_EPS.set(None if format_1 else eps))
        stack.callback(PRETENCE.reset, PRETENCE.set(None))

        copies = copies_of([*own, *plain])
        for parameter in own:
            stack.callback(_load, parameter, parameter.data, parameter.grad, parameter.requires_grad)
            _load(parameter, copies[id(parameter)], None, parameter.requires_grad or parameter.is_floating_point())
        generators = {id(each): copy.deepcopy(each) for each in held(containers, GENERATORS)}
        aliases = {id(each): stand_in(kept, kept.data) for each, kept in left_out.items()}
        exchange(containers, generators | aliases | {id(each): copies[id(each)] for each in plain})
        borrowed.paths |= {id(each): name for name, each in members(module).items()} if stacks else {}
        for each in found.values():
            if isinstance(each, nn.Module):
                _settle(each)
        stack.enter_context(standing_in())
        stack.enter_context(announcing())
        borrowed.attributes.originals = {copies[id(each)]: each for each in plain}
        borrowed.attributes.keep()
        borrowed.set_depths([each.kept for each in stacks])
        yield borrowed


@contextlib.contextmanager
def training(borrowed: Borrowed, fresh: bool = True) -> Iterator[None]:
    if fresh:
        borrowed.reset()
    try:
        for member in members(borrowed.module).values():
            if isinstance(member, nn.Module):
                member.train()
        yield
    finally:
        borrowed.reset()


@contextlib.contextmanager
def at_rest(module: nn.Module) -> Iterator[None]:
    """In eval mode with its own tensors, and afterwards with the attributes that it had."""
    restore = snapshot(containers_of(module))
    try:
        module.eval()
        yield
    finally:
        restore()


def _described(
    module: nn.Module,
    found: dict[str, nn.Module | nn.Parameter],
    own: list[Tensor],
    plain: list[Tensor],
    attributes: Attributes,
) -> Borrowed:
    parameters = [each for each in own if isinstance(each, nn.Parameter) and each.is_floating_point()]
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    # Not `weight`: reading it runs a parametrisation, which may have state.
    projections = {id(p) for each in found.values() if isinstance(each, nn.Linear) for p in each.parameters()}
    tables = {id(p) for p in frozen if p.ndim > 1 and id(p) not in projections}
    sizes: Counter[torch.dtype] = Counter()
    for each in parameters or filter(Tensor.is_floating_point, plain):
        sizes[each.dtype] += each.numel()
    return Borrowed(
        module=module,
        paths={id(member): name for name, member in found.items()},
        parameters=parameters,
        frozen=frozen,
        drawn=[parameter for parameter in parameters if id(parameter) not in tables],
        rounding=max((torch.finfo(each.dtype).eps for each in (*own, *plain) if each.dtype in HALVES), default=0.0),
        dtype=max(sizes, key=sizes.__getitem__, default=USERS_DEFAULT.get()),
        dtypes={each: each.dtype for each in own},
        attributes=attributes,
    )


def _has_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor)


def _load(parameter: Tensor, data: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    parameter.grad = None
    parameter.data = data
    parameter.requires_grad_(requires_grad)
    parameter.grad = grad


def _settle(module: nn.Module) -> None:
    module.eval()
    if is_parallel(module):  # its own forward would wait for the other processes
        vars(module)["forward"] = unwrapped(module).__call__


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)

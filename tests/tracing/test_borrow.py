"""What a borrowed module looks like, and that nothing of it shows afterwards."""

import collections
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from strangers import WIDTH, Block
from torch import nn
from torch.nn.utils import parametrizations, prune

from transformer_spec import check, record, verify
from transformer_spec.tracing.borrow import borrow
from transformer_spec.tracing.ops import Widen


def holding(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        nn.utils.spectral_norm,
        lambda linear: prune.random_unstructured(linear, "weight", 0.3),
    ],
)
def test_computed_weights_come_back(change):
    torch.manual_seed(0)
    change((module := Block()).up)
    before, attributes = copy.deepcopy(module.state_dict()), dict(vars(module.up))
    check(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(vars(module.up)[name] is value for name, value in attributes.items())


def test_a_prune_mask_is_not_drawn_anew():
    module = prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)
    mask = module.weight_mask
    with borrow(module) as borrowed:
        borrowed.randomise(0)
        assert torch.equal(module.weight_mask, mask.double())


def test_shared_memory_stays_shared():
    weight = nn.Parameter(torch.zeros(4, 6))
    module = holding(weight=weight, tied=weight, turned=nn.Parameter(weight.T), rows=nn.Parameter(weight[1:3]))
    with borrow(module) as borrowed:
        borrowed.randomise(0)
        assert module.tied is module.weight and module.weight.all()
        assert torch.equal(module.turned, module.weight.T) and torch.equal(module.rows, module.weight[1:3])
    assert not weight.any() and module.turned.data_ptr() == weight.data_ptr()


def test_every_tensor_is_widened_and_can_go_back_to_its_dtype():
    module = holding(turns=torch.ones(2, dtype=torch.complex64), pair=(torch.ones(2).half(), torch.arange(2)))
    module.big, module.small = nn.Linear(4, 4).bfloat16(), nn.Linear(1, 1)

    def dtypes():
        return [each.dtype for each in (module.turns, *module.pair, module.big.bias, module.small.bias, torch.ones(1))]

    own = dtypes()
    with borrow(nn.Identity()), borrow(module) as borrowed:
        borrowed.randomise(0)
        drawn = module.big.bias.clone()
        with borrowed.as_it_came():
            assert dtypes() == own and torch.equal(module.big.bias, drawn.bfloat16())
            assert torch.ones(1, device="cuda").cuda().to("cuda", torch.half).dtype == torch.half
        assert dtypes() == [torch.complex128, torch.float64, torch.int64, *[torch.float64] * 3]
        assert borrowed.dtype == torch.bfloat16 and torch.equal(module.big.bias, drawn)
    assert dtypes() == own


def test_reset_undoes_writes_in_place():
    cache = torch.zeros(4)
    module = holding(weight=nn.Parameter(torch.ones(2)), half_of_it=cache[:2], recent=collections.deque([1]))
    module.register_buffer("cache", cache)
    with borrow(module) as borrowed:
        for _ in range(3):
            module.cache[:2] += module.weight
            module.recent.append(2)
            assert module.half_of_it.tolist() == [1, 1]
            borrowed.reset()
            assert not module.cache.any() and not module.cache.requires_grad and list(module.recent) == [1]
    assert module.cache is cache and not cache.any()


def test_a_modules_own_generator_does_not_advance():
    module = holding(generator=torch.Generator())
    before = module.generator.get_state()
    with borrow(module):
        torch.rand(3, generator=module.generator)
    assert torch.equal(module.generator.get_state(), before)


def test_a_held_accumulator_survives_wherever_its_parameter_is_kept():
    weight = nn.Parameter(torch.ones(2, 2))
    module = holding(weight=weight, closure=lambda x: x @ weight, partial=functools.partial(F.linear, weight=weight))
    calls, accumulator = [], torch.autograd.graph.get_gradient_edge(weight).node
    accumulator.register_hook(lambda *_: calls.append(1))
    with borrow(module) as borrowed:
        borrowed.randomise(0)
        assert torch.equal(module.closure(torch.eye(2)), module.weight)
        assert torch.equal(module.partial(torch.eye(2)), module.weight.T)
    module.closure(torch.ones(2)).sum().backward()
    assert module.weight is weight and calls == [1]


def test_another_default_device_makes_no_difference():
    module = Block()
    with torch.device("meta"):
        assert check(module).verdict == "conforms"
        assert torch.ones(1).is_meta


class Written(nn.RMSNorm):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + torch.finfo(x.dtype).eps).rsqrt() * self.weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_default_eps_is_that_of_the_modules_own_dtype(dtype):
    module, x = nn.RMSNorm(4, dtype=dtype), torch.full((4,), 1e-4, dtype=dtype)
    expected = module(x).double()
    with borrow(module), Widen():
        torch.testing.assert_close(module(x.double()), expected, rtol=0.01, atol=0)
    with borrow(module, format_1=True), Widen():
        torch.testing.assert_close(module(x.double()), F.rms_norm(x.double(), [4], eps=2**-52))


def test_a_norm_with_its_default_eps_written_out_is_the_same(tmp_path):
    def with_norms(build):
        module = Block()
        module.norms = nn.ModuleList(build(WIDTH) for _ in range(2))
        return module

    record(with_norms(nn.RMSNorm), tmp_path)
    for build in Written, functools.partial(nn.RMSNorm, eps=torch.finfo(torch.float32).eps):
        verify(with_norms(build), tmp_path)
    with pytest.raises(AssertionError):
        verify(with_norms(functools.partial(nn.RMSNorm, eps=1e-5)), tmp_path)

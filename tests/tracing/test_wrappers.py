"""Compiled and distributed modules are checked as the plain ones, and go on working afterwards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from strangers import WIDTH, Block
from torch import nn

from transformer_spec import check
from transformer_spec.tracing.borrow import borrow


def whole(module, backend):
    return torch.compile(module, backend=backend)


def submodule(module, backend):
    module.own = torch.compile(module.own, backend=backend)
    return module


def in_place(module, backend):
    module.compile(backend=backend)
    return module


def method(module, backend):
    module.feed = torch.compile(module.feed, backend=backend)
    return module


@pytest.mark.parametrize("compiled", [whole, submodule, in_place, method])
def test_nothing_is_compiled_until_the_user_calls_it(compiled):
    graphs = []
    torch.compiler.reset()
    module = compiled(Block(), lambda graph, inputs: graphs.append(graph) or graph)
    names = list(module.state_dict())
    assert check(module).verdict == "conforms"
    with borrow(module) as borrowed:
        assert {name for name, _ in Block().named_parameters()} <= set(borrowed.paths.values())
    assert not graphs and list(module.state_dict()) == names
    module(torch.ones(1, 2, WIDTH), None)
    assert graphs


def test_a_parallel_wrapper_is_read_through():
    assert check(nn.DataParallel(Block())).verdict == "conforms"


RANK = """
import datetime, sys, torch, torch.distributed as dist
from safetensors.torch import save_file
from strangers import WIDTH, Block
from transformer_spec import check, record
from transformer_spec.tracing.borrow import borrow

rank, folder = int(sys.argv[1]), sys.argv[2]
with borrow(Block()):
    assert "torch._dynamo" not in sys.modules
dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=300), 2, rank)
torch.manual_seed(rank)
module = Block()
module.register_buffer("broadcast_on_every_call", torch.zeros(1))
wrapper = torch.nn.parallel.DistributedDataParallel(module)
if rank == 0:
    assert check(module).verdict == check(wrapper).verdict == "conforms"
    record(module, f"{folder}/baseline")
    with borrow(torch.nn.ModuleList([wrapper])):
        wrapper(torch.ones(1, 2, WIDTH), None)
wrapper(torch.randn(2, 3, WIDTH), None).square().sum().backward()
save_file({name: each.grad for name, each in module.named_parameters()}, f"{folder}/{rank}.safetensors")
dist.destroy_process_group()
"""


def test_two_processes_go_on_synchronising(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "PYTHONPATH": path}
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(rank), tmp_path], env=env) for rank in range(2)]
    try:
        assert [each.wait(600) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    first, second = (load_file(tmp_path / f"{rank}.safetensors") for rank in range(2))
    assert first and all(torch.equal(first[name], second[name]) for name in first)

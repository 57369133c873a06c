"""Run under torchrun. The first rank prints what was found in a sound run and in two faulty ones."""

import json

import torch
from torch import distributed, nn

from transformer_spec import watch


def found(bypasses=False, same_data=False):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(0 if same_data else distributed.get_rank())
    with watch(5) as run:
        for batch in torch.randn(6, 8, 4):
            optimizer.zero_grad()
            (model.module if bypasses else model)(batch).square().mean().backward()
            optimizer.step()
    (status,) = (each.status for each in run.report.clauses if each.id == "run.ranks-agree")
    return [status, *(each.id for each in run.report.findings)]


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    results = [found(), found(bypasses=True), found(same_data=True)]
    if not distributed.get_rank():
        print(json.dumps(results))
    distributed.destroy_process_group()

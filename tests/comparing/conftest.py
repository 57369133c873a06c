import json
import pkgutil
import sys

import pytest
import torch
from typer.testing import CliRunner

from transformer_spec import cli
from transformer_spec.commands import gates
from transformer_spec.targets.isolation import Stopped


@pytest.fixture
def invoke(monkeypatch, tmp_path):
    """The command's exit code and output, with its worker in this process."""

    def inline(job, *arguments, timeout, outputs):
        if timeout == 1:
            raise Stopped("It did not finish within 1 s.")
        return [json.loads(json.dumps(message)) for message in pkgutil.resolve_name(job)(*arguments)]

    def run(*arguments):
        with torch.random.fork_rng([]):
            result = CliRunner().invoke(cli.app, [*map(str, arguments)], catch_exceptions=False)
        return result.exit_code, " ".join(result.output.split())

    monkeypatch.setattr(gates, "isolated", inline)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    return run

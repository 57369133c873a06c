"""Most tests run the command's worker in this process, and many put a stand-in in the place of `check`."""

import json
import pkgutil
import sys
from pathlib import Path

import pytest
import torch
from page import samples

from transformer_spec import runner
from transformer_spec.targets import checking
from transformer_spec.targets.isolation import Stopped


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files into an empty current folder, and forgets afterwards what was imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["script"])

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8")
        return name

    with torch.random.fork_rng([]):
        yield write
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(vars(module).get("__spec__")):
            del sys.modules[name]


@pytest.fixture
def inline(write, monkeypatch):
    """A class called Fatal stops its worker."""

    def isolated(job, *arguments, timeout, alone):
        for message in pkgutil.resolve_name(job)(*arguments):
            if message.get("target", "").endswith(":Fatal"):
                raise Stopped(f"It did not finish within {timeout} s.")
            yield json.loads(json.dumps(message))

    monkeypatch.setattr(checking, "isolated", isolated)
    monkeypatch.setattr("transformer_spec.commands.check.cores", lambda: 1)


@pytest.fixture
def checked(inline, monkeypatch):
    """Each module that is checked, with its hints. It gets the report that its `sample` names, and its `design`."""
    seen = []

    def check(module, **hints):
        seen.append((module, hints))
        report = getattr(samples, getattr(module, "sample", "conforming"))()
        data = report.to_dict(pictures=True) | {"design": getattr(module, "design", {})}
        report.to_dict = lambda pictures=False: data
        return report

    monkeypatch.setattr(runner, "check", check)
    return seen

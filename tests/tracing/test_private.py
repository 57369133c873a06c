"""What the harness relies on and torch does not promise. A failure here means that torch has changed."""

import re
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from transformer_spec.tracing import private


def test_a_write_in_place_raises_the_version_also_through_a_view():
    x = torch.zeros(3)
    before = private.version_of(x)
    x + 1
    assert private.version_of(x) == before
    x[:1].add_(1)
    assert private.version_of(x) > before
    with torch.inference_mode():
        assert private.version_of(torch.zeros(3)) == 0


def test_a_compiled_module_is_told_from_a_plain_wrapper():
    assert private.is_compiled(torch.compile(nn.Linear(2, 2)))
    assert not private.is_compiled(nn.Sequential(nn.Linear(2, 2)))


def test_the_compiler_is_loaded_by_its_first_use_and_not_before():
    code = "import torch; from transformer_spec.tracing.private import compiler_is_loaded as is_loaded\n"
    code += "print(is_loaded()); torch.compile(abs); print(is_loaded())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True"]


def test_no_other_file_reaches_into_torch():
    reaches = re.compile(r"torch[\w.]*\._[a-z]|from torch\S* import _|\._(version|buffers|parameters|modules)\b", re.I)
    files = Path(private.__file__).parents[1].rglob("*.py")
    assert [file.name for file in files if reaches.search(file.read_text(encoding="utf-8"))] == ["private.py"]

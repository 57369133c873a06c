"""Run the command, and write the files that it is pointed at."""

import json
import sys

from typer.testing import CliRunner

from transformer_spec.cli import app

COMMAND = [sys.executable, "-P", "-c", "from transformer_spec.cli import app; app()"]
HEAD = "import torch\nfrom torch import nn\n"
ATTENTION = """
class Attention(nn.Module):
    def __init__(self, d_model, heads):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(d_model, 3 * d_model), nn.Linear(d_model, d_model)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.size(-1) ** 0.5
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
"""
UNSCALED = ATTENTION.replace(" / q.size(-1) ** 0.5", "")


def invoke(*arguments, **options):
    return CliRunner(**options).invoke(app, arguments, catch_exceptions=False)


def reports(*arguments):
    return json.loads(invoke("check", "--json", *arguments).stdout)["reports"]


def module(name, parameters="", body="pass", *lines):
    """The source of a class whose constructor runs `body`. `lines` follow it in the class."""
    head = f"class {name}(nn.Module):\n    def __init__(self, {parameters}):\n        super().__init__()\n"
    return f"{head}        {body}\n" + "".join(f"    {line}\n" for line in lines)


def notebook(*sources):
    """Its first cell is text."""
    code = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
    cells = [{"cell_type": "markdown", "metadata": {}, "source": "A title"}]
    cells += [code | {"source": source.splitlines(keepends=True)} for source in sources]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4})

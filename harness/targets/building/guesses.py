"""Values to try for a setting that is no known size, the likeliest first."""

import ast
import re
from typing import Any

import torch
from torch import nn

from .code import Code
from .uses import setting

WIDTH = object()  # stands for the model's width, until that is chosen
BY_NAME: dict[str, list[Any]] = {
    "bias|causal|masked|first$|norm_?before|pre_?(norm|ln)": [True, False],
    "^(is|use|has|with|no|do|add|apply|tie|share)_|flash": [False, True],
    "act(iv|_|$)|nonlin": ["relu", nn.ReLU(), nn.ReLU, "gelu"],
    "dtype": [torch.float32],
    "std$|init": [0.02, None],
    "mult|scaling|factor|ratio|percent|pct|fraction": [1, 2, None],
}
ANYTHING = WIDTH, 4, 0.1, None, False


def guesses(name: str, annotation: str, code: Code) -> list[Any]:
    compared = [node for node in code.nodes if isinstance(node, ast.Compare) and setting(node.left) == name]
    inside = (inner for node in compared for each in node.comparators for inner in ast.walk(each))
    constants = [node.value for node in inside if isinstance(node, ast.Constant)]
    if words := [each for each in dict.fromkeys(constants) if isinstance(each, str)]:
        return words
    if named := [values for pattern, values in BY_NAME.items() if re.search(pattern, name.lower())]:
        return [None] * (None in constants) + named[0]
    if "bool" in annotation or _is_a_condition(name, code):
        return [False, True]
    return [None] * (None in constants) + ([0.1, 1.0, 2.0] if "float" in annotation else [*ANYTHING])


def _is_a_condition(name: str, code: Code) -> bool:
    tests = [node.test for node in code.nodes if isinstance(node, ast.If | ast.IfExp)]
    tests += [each for node in code.nodes if isinstance(node, ast.BoolOp) for each in node.values]
    tests += [node.operand for node in code.nodes if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)]
    return name in map(setting, tests)

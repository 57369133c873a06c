"""Code that was written for a GPU is read as if it had been written for the CPU, where checks run."""

import ast
import re

GPU = re.compile(r"(cuda|mps)(:\d+)?")


class OnTheCpu(ast.NodeTransformer):
    """`.cuda()` becomes `.cpu()`, and a GPU's name becomes "cpu" where it is given as a device."""

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr == "cuda":
            node.func.attr, node.args, node.keywords = "cpu", [], []
        elif isinstance(node.func, ast.Attribute) and node.func.attr in ("to", "device"):
            _move(*node.args)
        _move(*(keyword.value for keyword in node.keywords if keyword.arg == "device"))
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        if isinstance(node.value, ast.Constant) and "device" in ast.unparse(node.targets[0]).lower():
            _move(node.value)
        return self.generic_visit(node)

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        defaults = zip(reversed(node.args), reversed(node.defaults), strict=False)
        _move(*(default for argument, default in defaults if argument.arg == "device"))
        return node


def _move(*nodes: ast.expr) -> None:
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and GPU.fullmatch(node.value):
            node.value = "cpu"

"""The user's code that a class or function can reach, and what it tells."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

from ..loading.program import Missing, Program
from ..loading.project import Project
from ..loading.statements import Statement, nested

ATTENTION = re.compile(r"attention|attn|transformer", re.IGNORECASE)
PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}


@dataclass(frozen=True)
class Definition:
    """Of a class or a function. A file that is imported under two names still has one of each."""

    program: Program
    statement: Statement
    name: str

    @property
    def key(self) -> tuple[str, str]:
        return self.statement.file, self.name


@dataclass(frozen=True)
class Code:
    definitions: list[Definition]

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """But for those of methods such as `from_pretrained`, which build it another way."""
        nodes = [node for each in self.definitions for node in each.statement.nodes]
        others = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name.startswith("from_"))
        left_out = {inner for node in others for inner in ast.walk(node)}
        return [node for node in nodes if node not in left_out]

    @cached_property
    def keys(self) -> set[tuple[str, str]]:
        return {each.key for each in self.definitions}

    @cached_property
    def attends(self) -> bool:
        names = {getattr(node, "attr", None) or getattr(node, "id", "") for node in self.nodes}
        names |= {each.name for each in self.definitions}
        multiplies = bool(names & PRODUCTS) or any(isinstance(node, ast.MatMult) for node in self.nodes)
        return any(map(ATTENTION.search, names)) or (multiplies and bool(names & {"softmax", "Softmax"}))

    def globals(self) -> Iterator[tuple[Program, str, Any]]:
        """Each global that it reads, also from another of the user's files, as in `config.d_model`."""
        for each in self.definitions:
            yield from _globals(each)

    def literals(self) -> set[float]:
        """The numbers in the bodies of its functions."""
        codes = [code for each in self.definitions for code in nested(each.statement.compiled())]
        functions = [code for code in codes if code.co_varnames]
        return {value for code in functions for value in code.co_consts if type(value) in (int, float)}


def definition(project: Project, value: object) -> Definition | None:
    if not callable(value) or isinstance(value, Missing):
        return None
    program, name = project.programs.get(getattr(value, "__module__", "")), getattr(value, "__qualname__", "")
    name = name.partition(".")[0]
    binders = [each for each in program.binders.get(name, []) if name in each.assigns] if program else []
    return Definition(program, binders[-1], name) if program and binders else None


def reach(project: Project, *values: object) -> Code:
    found: dict[tuple[str, str], Definition] = {}
    waiting = list(values)
    while waiting:
        each = definition(project, waiting.pop(0))
        if each and each.key not in found:
            found[each.key] = each
            waiting += [value for _, _, value in _globals(each)]
    return Code(list(found.values()))


def _globals(owner: Definition) -> Iterator[tuple[Program, str, Any]]:
    namespace = owner.program.namespace
    yield from ((owner.program, name, namespace[name]) for name in sorted(owner.statement.reads & namespace.keys()))
    for node in owner.statement.nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = namespace.get(node.value.id)
            lazy = vars(module).get("__getattr__") if isinstance(module, ModuleType) else None
            if isinstance(program := getattr(lazy, "__self__", None), Program):
                yield program, node.attr, program.value(node.attr)

"""What there is to check in a file: its module classes, its factories, and the parts that it writes as functions."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from torch import nn

from ..loading.program import Missing, Program
from ..loading.project import Project
from ..loading.signs import (
    PART,
    assigned,
    builds,
    callee,
    definitions,
    is_a_loader,
    looks_like_a_module,
    looks_like_a_part,
    unmoved,
)
from .calls import Call, calls_in, is_module_class
from .code import Code, definition, reach
from .sites import Site, sites


class Form(Enum):
    FACTORY = auto()
    CLASS = auto()
    SCRIPT = auto()  # `model = nn.Sequential(...)`
    FUNCTION = auto()


@dataclass(frozen=True, eq=False)
class Candidate:
    source: str  # the file, as it was typed
    name: str
    form: Form
    value: Any  # Missing if its statement did not run, and a Call for a script's model
    code: Code

    @property
    def target(self) -> str:
        return f"{self.source}:{self.name}"

    @property
    def key(self) -> tuple[str, str] | None:
        return self.code.definitions[0].key if self.code.definitions and self.form is not Form.SCRIPT else None

    def is_optional(self, code: Code) -> bool:
        """A loss or a convolutional net may share the file, and it is no failure that they cannot be checked.

        `code` is its own, with that of the parts that it was given.
        """
        named_as_a_part = self.form is not Form.FUNCTION and PART.search(self.name)
        return self._is_only_a_base() or not (code.attends or named_as_a_part or isinstance(self.value, Missing))

    def _is_only_a_base(self) -> bool:
        is_class = is_module_class(self.value)
        return is_class and self.value.forward is nn.Module.forward and bool(self.value.__subclasses__())


def candidates(project: Project, program: Program, source: str) -> list[Candidate]:
    defined = definitions(program.statements)
    classes = [name for name, node in defined.items() if isinstance(node, ast.ClassDef) and _is_module(program, node)]
    factories = _factories(program, defined)
    functions = [name for name, node in defined.items() if looks_like_a_part(node) and name not in factories]
    program.provide([*classes, *factories, *functions])  # at once, so that the statements keep their order
    found = []
    for form, names in (Form.FACTORY, factories), (Form.CLASS, classes), (Form.FUNCTION, functions):
        values = {name: program.value(name) for name in names}
        usable = {name: value for name, value in values.items() if _is(form, value)}
        found += [Candidate(source, name, form, value, reach(project, value)) for name, value in usable.items()]
    return found + list(_scripts(project, program, source, has_classes=bool(classes)))[:1]


def _is(form: Form, value: object) -> bool:
    if isinstance(value, Missing):
        return form is not Form.FACTORY
    return is_module_class(value) if form is Form.CLASS else callable(value)


def _is_module(program: Program, node: ast.ClassDef) -> bool:
    """Only its bases are run to tell, since a data set's class may need the data."""
    names = [base for base in node.bases if isinstance(base, ast.Name | ast.Attribute)]
    return looks_like_a_module(node) or any(_names_a_module_class(program, base) for base in names)


def _names_a_module_class(program: Program, node: ast.expr) -> bool:
    first, *rest = ast.unparse(node).split(".")
    if isinstance(own := definitions(program.binders.get(first, [])).get(first), ast.ClassDef):
        return looks_like_a_module(own) or (first not in map(ast.unparse, own.bases) and _is_module(program, own))
    value = program.value(first)
    for name in rest:
        value = None if isinstance(value, Missing) else getattr(value, name, None)
    return is_module_class(value)


def _factories(program: Program, defined: dict[str, ast.ClassDef | ast.FunctionDef]) -> list[str]:
    """Functions that return a module that they have not been handed."""
    found: list[str] = []
    for name, node in defined.items():
        made = [call for call in builds(node) if callee(call)[:1].isupper() or callee(call) in found]
        if any(isinstance(each, ast.arg) and each.arg in ("module", "model", "layer") for each in ast.walk(node)):
            continue  # it copies or converts a module
        if isinstance(node, ast.FunctionDef) and is_a_loader(node):
            continue
        if any(callee(call) in found or _names_a_module_class(program, call.func) for call in made):
            found.append(name)
    return found


def _scripts(project: Project, program: Program, source: str, has_classes: bool) -> Iterator[Candidate]:
    """A model that the script puts together with no class of its own."""
    for site in sites(program, frozenset()):
        values = {name: assigned(site.statement.node, name) for name in site.statement.assigns}
        kind = callee(site.node) if isinstance(site.node, ast.Call) else ""
        whole = [name for name, value in values.items() if value and unmoved(value) is site.node]
        if whole and (kind == "Sequential" or (kind.startswith("Transformer") and not has_classes)) and site.call:
            code = reach(project, *(each.function for each in calls_in(site.call)))
            if code.attends or not has_classes:
                yield Candidate(source, whole[0], Form.SCRIPT, site.call, code)


def own_calls(
    project: Project, candidate: Candidate, programs: list[Program], factories: frozenset[str]
) -> Iterator[Call]:
    """How the files themselves build it."""
    for program in programs:
        for site in sites(program, factories):
            if _calls(site, candidate.name) and site.call:
                made = definition(project, site.call.function)
                yield from [site.call] if made and made.key == candidate.key else []


def _calls(site: Site, name: str) -> bool:
    return isinstance(site.node, ast.Call) and callee(site.node) == name

"""The places where a file builds a module itself. Their arguments are worked out, and the script around them is not."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..loading.guard import Refused
from ..loading.program import Program
from ..loading.signs import PART, assigned, callee, unmoved
from ..loading.statements import Statement, own_scope
from .calls import Call, call_of, opened


@dataclass(frozen=True)
class Site:
    program: Program
    before: list[Statement]  # in its scope
    statement: Statement
    node: ast.expr
    factories: frozenset[str]  # functions that may be followed like classes

    @cached_property
    def call(self) -> Call | None:
        found = self._read(self.node, len(self.before))
        return found if isinstance(found, Call) else None

    @cached_property
    def _scope(self) -> Program:
        return Program(self.before, {}, self.program.uses_of_missing, outer=self.program)

    @cached_property
    def _seen(self) -> dict[ast.expr, Any]:
        return {}

    def _read(self, node: ast.expr, end: int) -> Any:
        """A call, a value, or `...` where it cannot be had. `end` is how many statements precede it."""
        if node not in self._seen:
            try:
                self._seen[node] = self._reading(unmoved(node), end)
            except (Exception, SystemExit, Refused):
                self._seen[node] = ...
        return self._seen[node]

    def _reading(self, node: ast.expr, end: int) -> Any:
        match node:
            case ast.Name(name):
                binders = [number for number, each in enumerate(self.before[:end]) if name in each.binds]
                if binders and (value := assigned(self.before[binders[-1]].node, name)):
                    return self._read(value, binders[-1])
            case ast.Dict(keys, values) if keys and all(isinstance(key, ast.Constant) for key in keys):
                entries = zip(keys, values, strict=True)
                return Call("dict", dict, {key.value: self._read(value, end) for key, value in entries})  # type: ignore[union-attr]
            case ast.Call() if self._builds(node):
                return self._call(node, end)
        return opened(self._scope.evaluate(node, self.statement.file))

    def _builds(self, node: ast.Call) -> bool:
        name = callee(node)
        return (name[:1].isupper() or name in {"dict", *self.factories} or bool(PART.search(name))) and not any(
            isinstance(each, ast.Starred) for each in node.args
        )

    def _call(self, node: ast.Call, end: int) -> Any:
        function = self._scope.evaluate(node.func, self.statement.file)
        named: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self._read(keyword.value, end)
            named |= {keyword.arg: value} if keyword.arg else value.defaults | value.named
        if function is dict and not node.args:
            return Call("dict", dict, named)
        call = call_of(ast.unparse(node.func), function, *(self._read(each, end) for each in node.args), **named)
        if call.is_config and not (call.named or call.defaults or call.unnamed):  # its settings are attributes
            return opened(self._scope.evaluate(node, self.statement.file))
        return call


def sites(program: Program, factories: frozenset[str]) -> Iterator[Site]:
    """Every call in the script, the last first, and then every call in its functions."""
    script = [each for each in program.statements if not (each.defines or each.imports)]
    top = [step for each in script for step in steps(each.file, [each.node])]
    scopes = [(top, 0)]
    for each in program.statements:
        if isinstance(each.node, ast.FunctionDef):
            scopes.append(([*top, *steps(each.file, [*_defaults(each.node), *each.node.body])], len(top)))
    for scope, start in scopes:
        for number, statement in reversed(list(enumerate(scope))[start:]):
            for node in own_scope(statement.node):
                if isinstance(node, ast.Call) and (callee(node)[:1].isupper() or callee(node) in factories):
                    yield Site(program, scope[:number], statement, node, factories)


def steps(file: str, nodes: list[ast.stmt]) -> Iterator[Statement]:
    """Statements, with each block that builds something opened up."""
    for node in nodes:
        blocks = [getattr(node, name, []) for name in ("orelse", "body")]  # so that the main branch has the last word
        calls = (each for each in own_scope(node) if isinstance(each, ast.Call))
        if any(blocks) and any(callee(each)[:1].isupper() for each in calls):
            yield from steps(file, [inner for block in blocks for inner in block])
        else:
            yield Statement(file, node)


def _defaults(function: ast.FunctionDef) -> Iterator[ast.stmt]:
    pairs = zip(reversed(function.args.args), reversed(function.args.defaults), strict=False)
    for argument, default in [*pairs, *zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)]:
        if default:
            assignment = ast.Assign([ast.Name(argument.arg, ast.Store())], default)
            yield ast.fix_missing_locations(ast.copy_location(assignment, default))

"""A file or a notebook as a list of statements, each with the names that it binds and reads. Nothing is run here."""

import __future__

import ast
import copy
import dis
import linecache
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from ..errors import TargetError
from ..notebooks import as_python, cells
from .devices import OnTheCpu

DEFINITIONS = ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
OWN_SCOPE = ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
CHANGES_IN_PLACE = re.compile(r"add(_\w+)?|append|extend|insert|update|set_?defaults?|[a-z]\w*_")
DEFINES = re.compile(r"^(class|def) +(\w+)", re.MULTILINE)
STAR = "*"  # what `from x import *` binds


@dataclass(frozen=True, eq=False)
class Statement:
    file: str  # or the name of a cell
    node: ast.stmt
    in_main: bool = False  # under `if __name__ == "__main__":`
    error: SyntaxError | None = None  # of a cell that cannot be read. The node then only stands for a definition in it

    @cached_property
    def assigns(self) -> frozenset[str]:
        return frozenset(name for node in own_scope(self.node) for name in _assigned_by(node))

    @cached_property
    def binds(self) -> frozenset[str]:
        """Also the names whose value it changes, as in `config.depth = 2`."""
        return self.assigns | {name for node in own_scope(self.node) for name in _changed_by(node)}

    @cached_property
    def changes_when_called(self) -> frozenset[str]:
        """The globals that the function which it defines assigns, or whose attributes it sets."""
        declared = {name for node in self.nodes if isinstance(node, ast.Global) for name in node.names}
        stored = (node for node in self.nodes if isinstance(node, ast.Attribute | ast.Subscript | ast.Expr))
        changed = {name for node in stored for name in _changed_by(node)} & self.reads
        return frozenset(declared | changed) if isinstance(self.node, ast.FunctionDef) else frozenset()

    @cached_property
    def reads(self) -> frozenset[str]:
        """Global names, be it now or when a function that it defines is called."""
        try:
            steps = [step for code in nested(self.compiled()) for step in dis.get_instructions(code)]
        except SyntaxError:
            return frozenset()
        return frozenset(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")) - {"__name__"}

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.node))

    @property
    def defines(self) -> bool:
        return isinstance(self.node, DEFINITIONS)

    @property
    def imports(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    def compiled(self) -> CodeType:
        """Annotations are left unevaluated, so that what only they name may be missing."""
        if self.error:
            raise self.error
        flags = __future__.annotations.compiler_flag
        code: CodeType = compile(ast.Module([self.node], []), self.file, "exec", flags, dont_inherit=True)
        return code


def read(path: Path) -> list[Statement]:
    if path.suffix.lower() != ".ipynb":
        return list(_statements(str(path), _script(decode_source(path.read_bytes()), str(path))))
    try:
        sources = cells(str(path))
    except Exception as error:  # nbformat has a kind of error for each kind of damage
        raise TargetError(f"{path.name} cannot be read as a notebook: {str(error)[:200]}") from error
    return [statement for name, source in sources.items() for statement in _cell(name, source)]


def _parsed(source: str, file: str) -> list[ast.stmt]:
    tree: ast.Module = OnTheCpu().visit(ast.parse(source, file))
    return tree.body


def _script(source: str, file: str) -> list[ast.stmt]:
    """One that was exported from a notebook may have kept its `!pip` lines."""
    try:
        return _parsed(source, file)
    except SyntaxError as error:
        if not (error.text or "").lstrip().startswith(("!", "%")):
            raise
    return _parsed(as_python(source), file)


def _cell(name: str, source: str) -> Iterator[Statement]:
    linecache.cache[name] = len(source), None, [f"{line}\n" for line in source.split("\n")], name
    try:
        yield from _statements(name, _parsed(source, name))
    except SyntaxError:
        if re.search(r"^(class|def|import|from) |^\s*\w+ *=", source, re.MULTILINE):  # or IPython is not worth its time
            yield from _cell_with_magics(name, source)


def _cell_with_magics(name: str, source: str) -> Iterator[Statement]:
    try:
        yield from _statements(name, _parsed(as_python(source), name))
    except SyntaxError as error:  # an earlier draft must not be judged in place of what this cell defines
        body = "def forward(): ..." if "def forward" in source else "..."
        for keyword, defined in DEFINES.findall(source):
            yield Statement(name, ast.parse(f"{keyword} {defined}():\n {body}").body[0], error=error)


def _statements(file: str, nodes: Iterable[ast.stmt], in_main: bool = False) -> Iterator[Statement]:
    for node in nodes:
        match node:
            case ast.If(test=ast.Compare(left=ast.Name("__name__"), ops=[ast.Eq()])):
                yield from _statements(file, node.body, in_main=True)
                yield from _statements(file, node.orelse, in_main)
            case ast.Import() | ast.ImportFrom():  # one at a time, as any of them may be missing
                for alias in node.names:
                    single = copy.copy(node)
                    single.names = [alias]
                    yield Statement(file, single, in_main)
            case _:
                yield Statement(file, node, in_main)


def own_scope(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all within it, but for the insides of functions, classes and comprehensions."""
    yield node
    if not isinstance(node, DEFINITIONS + OWN_SCOPE):
        for child in ast.iter_child_nodes(node):
            yield from own_scope(child)


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _assigned_by(node: ast.AST) -> list[str]:
    match node:
        case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
            return [node.name]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
        case ast.Name(ctx=ast.Store()):
            return [node.id]
    return []


def _changed_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
            return _root(node)
        case ast.Expr(ast.Call(ast.Name("setattr"), [holder, *_])):
            return _root(holder)
        case ast.Expr(ast.Call(ast.Attribute(holder, method))) if CHANGES_IN_PLACE.fullmatch(method):
            return _root(holder)
    return []


def _root(node: ast.AST) -> list[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []

"""Which files of a folder hold models, and which of them belong together. Nothing is run here."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..errors import TargetError
from .signs import builds, callee, definitions, is_unfinished, looks_like_a_module, looks_like_a_part
from .statements import Statement, read

SUFFIXES = ".py", ".ipynb"
PASSED_OVER = "__pycache__", "node_modules", "site-packages", "tests", "__MACOSX"
MOST_FILES = 2000


@dataclass(frozen=True)
class Group:
    """What one process checks."""

    files: tuple[str, ...]
    scripts: tuple[str, ...] = ()  # they import those files, and may show how their models are built
    names: frozenset[str] = frozenset()  # of the modules and parts that the files define
    is_unfinished: bool = False


def sources(folder: Path) -> Iterator[Path]:
    for root, folders, files in os.walk(folder):
        kept = (name for name in folders if name[0] != "." and name not in PASSED_OVER)
        folders[:] = sorted(name for name in kept if not os.path.exists(Path(root, name, "pyvenv.cfg")))
        paths = (Path(root, name) for name in sorted(files) if not name.startswith((".", "test_")))
        yield from (path for path in paths if path.suffix.lower() in SUFFIXES and path.is_file())


def groups(folder: Path) -> list[Group]:
    """Each model's file with the files of its parts, the largest first."""
    paths = list(sources(folder))
    if len(paths) > MOST_FILES:
        raise TargetError(f"{folder} has over {MOST_FILES:,} Python files and notebooks. Name a folder inside it.")
    read_ = {path: _read(path) for path in paths}
    statements = {path: each or [] for path, each in read_.items()}
    imports = {path: set(_imported(path, each)) & statements.keys() for path, each in statements.items()}
    classes = {
        name for each in statements.values() for name, node in definitions(each).items() if looks_like_a_module(node)
    }
    models = [path for path in paths if _is_broken_model(path, read_[path]) or holds_a_model(statements[path], classes)]
    reached = {path: _closure(path, imports) for path in models}
    importers: dict[Path, set[Path]] = {path: set() for path in paths}
    for path, imported in imports.items():
        for each in imported:
            importers[each].add(path)
    left, found = set(models), []
    for first in sorted(models, key=lambda path: -len(reached[path])):
        if first in left:
            files = [path for path in reached[first] if path in left]
            left -= set(files)
            users = sorted(path for path in _closure(first, importers) if path not in reached)
            found.append(_group(files, users, statements))
    return found


def _group(files: list[Path], users: list[Path], statements: dict[Path, list[Statement]]) -> Group:
    defined = definitions([each for path in files for each in statements[path]])
    scripts = [path for path in users if defined.keys() & _called(statements[path])]
    parts = [node for node in defined.values() if looks_like_a_module(node) or looks_like_a_part(node)]
    unfinished = any(is_unfinished(inner) for node in parts for inner in ast.walk(node))
    return Group(tuple(map(str, files)), tuple(map(str, scripts)), frozenset(node.name for node in parts), unfinished)


def _called(statements: list[Statement]) -> set[str]:
    return {callee(node) for each in statements for node in each.nodes if isinstance(node, ast.Call)}


def with_its_scripts(file: str) -> Group:
    """A file, and those beside it that import it."""
    path = Path(file)
    imports = re.compile(rb"^(from|import) +\.?%b\b" % re.escape(os.fsencode(path.stem)), re.MULTILINE)
    beside = sorted(path.parent.glob("*.py"))[:MOST_FILES] if path.is_file() else []
    readable = (each for each in beside if each != path and each.is_file() and os.access(each, os.R_OK))
    return Group((file,), tuple(str(each) for each in readable if imports.search(each.read_bytes())))


def holds_a_model(statements: list[Statement], classes: set[str]) -> bool:
    """`classes` are the names of modules in other files, which this one may extend or put together."""
    for node in definitions(statements).values():
        uses = map(ast.unparse, node.bases) if isinstance(node, ast.ClassDef) else map(callee, builds(node))
        if looks_like_a_module(node) or looks_like_a_part(node) or classes.intersection(uses):
            return True
    return False


def _read(path: Path) -> list[Statement] | None:
    try:
        return read(path)
    except (SyntaxError, ValueError, OSError, RecursionError):
        return None


def _is_broken_model(path: Path, statements: list[Statement] | None) -> bool:
    """It goes to a worker, which says what is wrong with it."""
    return statements is None and (not os.access(path, os.R_OK) or b"torch" in path.read_bytes())


def _imported(path: Path, statements: list[Statement]) -> Iterator[Path]:
    for node in (node for each in statements for node in each.nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
        names = [module, *(f"{module}.{alias.name}" for alias in node.names)]
        for parts in filter(None, ([part for part in name.split(".") if part] for name in names)):
            bases = (folder.joinpath(*parts) for folder in (path.parents[level - 1 : level] if level else path.parents))
            files = (file for base in bases for file in (Path(f"{base}.py"), base / "__init__.py"))
            yield from [file for file in files if file.is_file()][:1]


def _closure(first: Path, imports: dict[Path, set[Path]]) -> list[Path]:
    found, seen = [first], {first}
    for path in found:
        found += sorted(imports[path] - seen)
        seen |= imports[path]
    return found

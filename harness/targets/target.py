"""A target is `file.py:EXPR` or `package.module:EXPR`. Without an EXPR it stands for the module classes in the file."""

import difflib
import importlib
import importlib.util
import inspect
import re
import sys
from importlib.machinery import SourceFileLoader
from itertools import takewhile
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from .errors import TargetError
from .loading.folders import SUFFIXES
from .loading.project import Project
from .loading.signs import definitions, looks_like_a_module
from .loading.statements import nested

FORMS = "A target is file.py:EXPR, package.module:EXPR, hf:NAME or a transformers folder; `check` also takes a path"


def split(target: str) -> tuple[str, str]:
    """The source and the EXPR. Both may hold colons: a Windows drive, a lambda."""
    match = re.fullmatch(r"(?si)(.*?\.(?:py|ipynb)|\w+(?:\.\w+)*)(?::(.*))?", target)
    if not match or (match[2] is None and Path(target).is_file() and not target.lower().endswith(SUFFIXES)):
        raise TargetError(f"{target!r} is not a Python file or module. {FORMS}.")
    return match[1], (match[2] or "").strip()


def load(source: str) -> ModuleType:
    """Import it as Python would from the current folder. This changes `sys.path`, so it belongs in a worker."""
    sys.path.insert(0, str(Path.cwd()))
    if source.lower().endswith(SUFFIXES):
        return _load_file(source)
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if f"{source}.".startswith(f"{error.name}."):  # the target itself, and not something that it imports
            raise TargetError(f"There is no module {source}. {FORMS}.") from None
        raise


def _load_file(source: str) -> ModuleType:
    path = Path(source).resolve()
    if not path.is_file():
        raise TargetError(f"There is no file {source}.")
    sys.path.insert(0, str(path.parent))
    if path.suffix.lower() == ".ipynb":
        return _load_notebook(path)
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    names = [*(folder.name for folder in reversed(packages)), path.stem]
    if (
        packages and "." not in "".join(names) and path.suffix == ".py"
    ):  # only under its full name do its relative imports work
        sys.path.insert(0, str(packages[-1].parent))
        return importlib.import_module(".".join(names).removesuffix(".__init__"))
    name = path.stem.replace(".", "_")
    while name in sys.modules:  # a file called copy.py must not replace the library's
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_notebook(path: Path) -> ModuleType:
    """It cannot be imported, so its names are defined as for a bare path, when they are first asked for."""
    program = Project().open(path)
    program.provide(name for name, node in definitions(program.statements).items() if looks_like_a_module(node))
    return sys.modules[program.namespace["__name__"]]


def classes(module: ModuleType) -> list[str]:
    """The module classes that are defined in it, not those that it imports."""
    names: dict[type, str] = {}
    for name, value in vars(module).items():
        is_module = isinstance(value, type) and issubclass(value, nn.Module) and not inspect.isabstract(value)
        if is_module and value.__module__ == module.__name__:
            names.setdefault(value, name)
    return list(names.values())


def evaluate(module: ModuleType, expression: str) -> object:
    if expression.isidentifier() and not hasattr(module, expression):
        known = difflib.get_close_matches(expression, vars(module)) or classes(module)
        raise TargetError(f"It defines no {expression}." + (f" Did you mean {' or '.join(known)}?" if known else ""))
    code = compile(expression, "<EXPR>", "eval")
    used = {name: getattr(module, name) for each in nested(code) for name in each.co_names if hasattr(module, name)}
    return eval(code, {"torch": torch, "nn": nn, **used})

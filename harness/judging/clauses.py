"""Load the clauses. No other file of the harness imports them."""

import functools
import importlib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from ..core.clause import Clause, clauses_in

# As (folder, pattern).
FOR_ANY_MODULE = ("spec", "test_*.py"), ("conformance", "test_torch.py")
EVERYTHING = *FOR_ANY_MODULE, ("spec", "*/test_*.py"), ("conformance", "test_*.py")


def clauses(everything: bool = False) -> list[Clause]:
    """Those that apply to any module or, with `everything`, also those on `impl` alone."""
    found = [clause for file in clause_files(everything) for clause in clauses_in(file)]
    return found if everything else [*(clause for clause in found if clause.kinds), *usage_clauses().values()]


def clause_files(everything: bool = False) -> list[ModuleType]:
    return _files(EVERYTHING if everything else FOR_ANY_MODULE)


def _files(patterns: Iterable[tuple[str, str]]) -> list[ModuleType]:
    names = []
    for folder, pattern in patterns:
        package = importlib.import_module(f"..{folder}", __package__)
        root = Path(package.__path__[0])
        paths = [path.relative_to(root).with_suffix("") for path in sorted(root.glob(pattern))]
        names += [".".join([package.__name__, *path.parts]) for path in paths]
    return [importlib.import_module(name) for name in dict.fromkeys(names)]


@functools.cache
def usage_clauses() -> dict[str, Clause]:
    """By id, those that take a cache, a generation loop or a loss."""
    return {clause.id: clause for file in _files([("spec", "usage/test_*.py")]) for clause in clauses_in(file)}


def training_clauses() -> list[Clause]:
    """Those that take a watched run."""
    return [clause for file in _files([("spec", "training/test_*.py")]) for clause in clauses_in(file)]


def kernel_clauses() -> list[Clause]:
    """Those that take an attention function."""
    return [clause for file in _files([("spec", "kernels/test_*.py")]) for clause in clauses_in(file)]


def building_clause() -> Clause:
    """The one that takes a constructor."""
    (clause,) = clauses_in(*_files([("spec", "test_construction.py")]))
    return clause

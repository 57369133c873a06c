"""Load the clauses. No other file of the harness imports them."""

import importlib
import pkgutil
import re

from ..core.clause import Clause, clauses_in

SPEC = ("attention", "masks", "layers", "positions", "model", "state", "dropout")
FILES = [*(f"spec.test_{topic}" for topic in SPEC), "conformance.test_torch", "conformance.test_training"]


def clauses(everything: bool = False) -> list[Clause]:
    """Those that apply to any module or, with `everything`, also those on `impl` alone."""
    files = list(FILES)
    shared = pkgutil.iter_modules(importlib.import_module("..spec", __package__).__path__)
    files += [f"spec.{file.name}" for file in shared if re.match("test_(?!tutorial|translator)", file.name)]
    for folder in ("spec", "conformance") if everything else ():
        found = pkgutil.iter_modules(importlib.import_module(f"..{folder}", __package__).__path__)
        files += [f"{folder}.{file.name}" for file in found if file.name.startswith("test_")]
    modules = [importlib.import_module(f"..{name}", __package__) for name in dict.fromkeys(files)]
    return [clause for module in modules for clause in clauses_in(module) if everything or clause.kinds]

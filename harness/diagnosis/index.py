"""Every cause, by its id."""

import importlib
import pkgutil
from pathlib import Path

from .causes import Cause
from .failures import BY_CLAUSE

_files = [
    importlib.import_module(f".{file.name}", __package__)
    for file in pkgutil.iter_modules([str(Path(__file__).parent)])
    if file.name != "index"
]
_found = [value for file in _files for value in vars(file).values() if isinstance(value, Cause)] + [*BY_CLAUSE.values()]

CAUSES = {cause.id: cause for cause in sorted(_found, key=lambda cause: cause.id)}

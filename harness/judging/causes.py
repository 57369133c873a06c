"""Every cause, by its id."""

import importlib
import pkgutil

from ..core.causes import Cause

FOLDERS = "core", "calling", "laws", "reading", "judging", "watching"


def all_causes() -> dict[str, Cause]:
    folders = [importlib.import_module(f"..{folder}", __package__) for folder in FOLDERS]
    files = [file.name for each in folders for file in pkgutil.walk_packages(each.__path__, f"{each.__name__}.")]
    values = [value for file in files for value in vars(importlib.import_module(file)).values()]
    return {cause.id: cause for cause in sorted((v for v in values if isinstance(v, Cause)), key=lambda c: c.id)}

"""The user's files as modules whose names are defined when they are first asked for."""

import contextlib
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from itertools import takewhile
from pathlib import Path
from types import ModuleType

import torch

from ..errors import is_users
from .program import Program
from .statements import read

ANCESTORS = 4  # how many folders above a file may be the root that its imports start from
PRIVATE = "_checked"  # begins the name of each file that is opened
OURS = __name__.partition(".")[0]


@dataclass(eq=False)
class Project(MetaPathFinder, Loader):
    """An importer for the files that lie around the one that is checked. Libraries are imported as ever."""

    roots: list[Path] = field(default_factory=list)
    programs: dict[str, Program] = field(default_factory=dict)  # by the name of the module
    uses_of_missing: list[str] = field(default_factory=list)

    def open(self, path: Path, package: str | None = None) -> Program:
        """Raises SyntaxError or TargetError for a file that cannot be read."""
        if not package:
            ancestors = _ancestors(path)
            self.roots += [each for each in ancestors if each not in self.roots]
            _extend_path(first=[path.parent, Path.cwd()], last=ancestors)
            package = _package(f"{PRIVATE}{len(self.programs)}", ancestors)
        name = f"{package}.{PRIVATE}_{path.stem.replace('.', '_')}"
        spec = ModuleSpec(name, self, origin=str(path))
        spec.has_location = True
        module = sys.modules[name] = module_from_spec(spec)
        self.exec_module(module)
        return self.programs[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] in (OURS, *sys.stdlib_module_names):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and path is None and (package := self._package_named_as(spec)):
            spec = PathFinder.find_spec(name, [str(package.parent)])
            if spec and not spec.origin:  # it has no __init__.py
                return spec
        if not (spec and spec.origin and spec.origin.endswith(".py") and is_users(spec.origin)):
            return None
        if not any(Path(spec.origin).resolve().is_relative_to(root) for root in [*self.roots, Path.cwd()]):
            return None
        spec.loader = self
        return spec

    def _package_named_as(self, spec: ModuleSpec) -> Path | None:
        """In `model/model.py`, the name `model` means the folder, since a file does not import itself."""
        opened = (sys.modules[name].__file__ for name in self.programs if name.startswith(PRIVATE))
        folders = Path(spec.origin).parents if spec.origin and spec.origin in opened else ()
        return next((each for each in folders if each.name == spec.name), None)

    def exec_module(self, module: ModuleType) -> None:
        program = Program(read(Path(module.__file__ or "").resolve()), vars(module), self.uses_of_missing)
        self.programs[module.__name__] = program
        vars(module)["__getattr__"] = program.attribute
        program.take_on_defaults()


@contextlib.contextmanager
def opened() -> Iterator[Project]:
    project, path, folder = Project(), list(sys.path), Path.cwd()
    dtype = torch.get_default_dtype()
    sys.meta_path.insert(0, project)
    try:
        with contextlib.chdir(folder):
            yield project
    finally:
        sys.meta_path.remove(project)
        sys.path[:] = path
        torch.set_default_dtype(dtype)
        for name in [name for name in sys.modules if name in project.programs or name.startswith(PRIVATE)]:
            del sys.modules[name]


def _package(root: str, ancestors: list[Path]) -> str:
    """The file's folder as a package, so that relative imports work and a file called copy.py replaces no library."""
    names = [each.name for each in takewhile(lambda each: "." not in each.name, ancestors[:-1])]
    spec = ModuleSpec(root, None, is_package=True)
    spec.submodule_search_locations = [str(ancestors[len(names)])]
    sys.modules[root] = module_from_spec(spec)
    return ".".join([root, *reversed(names)])


def _ancestors(path: Path) -> list[Path]:
    """Its folder and those above it, up to the root of its repository."""
    folders = list(path.parents)[: ANCESTORS + 1]
    return folders[: next((number for number, each in enumerate(folders, 1) if (each / ".git").exists()), None)]


def _extend_path(first: list[Path], last: list[Path]) -> None:
    """The user's `utils` goes before an installed one, but their `tokenize` not before Python's own."""
    standard = [number for number, each in enumerate(sys.path, 1) if each.startswith(sysconfig.get_path("stdlib"))]
    after = max((number for number in standard if "site-packages" not in sys.path[number - 1]), default=0)
    sys.path[after:after] = map(str, first)
    sys.path[:] = dict.fromkeys([*sys.path, *map(str, last)])

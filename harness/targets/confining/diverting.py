"""Send Python's file functions, and the native writers that are known, through an overlay. There is no way back."""

import builtins
import contextlib
import functools
import io
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

from .overlay import Overlay

Divert = Callable[[Overlay, Any], Any]
READ, WRITE, MAKE = Overlay.to_read, Overlay.to_write, Overlay.to_make
CHANGE = functools.partial(Overlay.to_write, keep=True)
# For each function, its arguments that are paths, by position and name, and what it does to each.
PATHS: dict[str, dict[tuple[int, str], Divert]] = {
    **{f"os:{name}": {(0, "path"): READ} for name in ("stat", "lstat", "statvfs", "access", "readlink", "chdir")},
    **{f"os:{name}": {(0, "path"): CHANGE} for name in ("chmod", "utime", "truncate")},
    **{name: {(0, "path"): Overlay.to_remove} for name in ("os:remove", "os:unlink", "os:rmdir", "shutil:rmtree")},
    **{f"os:{name}": {(0, "src"): Overlay.to_move, (1, "dst"): WRITE} for name in ("rename", "replace")},
    "os:mkdir": {(0, "path"): MAKE},
    "os:link": {(0, "src"): CHANGE, (1, "dst"): MAKE},
    "os:symlink": {
        (0, "src"): lambda view, path: CHANGE(view, path) if os.path.isabs(path) else path,
        (1, "dst"): MAKE,
    },
    "sqlite3:connect": {(0, "database"): lambda view, name: name if ":memory:" in str(name) else CHANGE(view, name)},
    "torch:save": {(1, "f"): WRITE},
    "torch:load": {(0, "f"): READ},
    "torch.serialization:save": {(1, "f"): WRITE},
    "torch.jit:save": {(1, "f"): WRITE},
    **{f"torch.jit:{name}.save": {(1, "f"): WRITE} for name in ("ScriptModule", "RecursiveScriptModule")},
    "safetensors:safe_open": {(0, "filename"): READ},
    **{f"safetensors.{name}:safe_open": {(0, "filename"): READ} for name in ("torch", "numpy")},
    **{f"safetensors.{name}:serialize_file": {(1, "filename"): WRITE} for name in ("torch", "numpy")},
    "pyarrow:memory_map": {(0, "path"): READ},
    "pyarrow:input_stream": {(0, "source"): READ},
    "tokenizers:Tokenizer.save": {(1, "path"): WRITE},
    "tokenizers:Tokenizer.from_file": {(0, "path"): READ},
    "tokenizers.models:Model.save": {(1, "folder"): WRITE},
}


def installed() -> Iterator[tuple[str, Any, str]]:
    """Each function that this environment has, with its owner and its name there. Libraries are imported on the way."""
    for name in PATHS:
        module, _, path = name.partition(":")
        holder, _, attribute = path.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):  # an extra is absent, or torch has dropped it
            getattr(owner := pkgutil.resolve_name(f"{module}:{holder}"), attribute)
            yield name, owner, attribute


def divert(view: Overlay) -> None:
    for name, owner, attribute in installed():
        setattr(owner, attribute, _diverted(view, getattr(owner, attribute), PATHS[name]))
    builtins.open = io.open = _opening(view, io.open)
    os.open = _opening_by_flags(view, os.open)
    os.scandir = _scanning(view, os.scandir)
    os.listdir = _listing(view, os.listdir)


def _diverted(view: Overlay, function: Callable[..., Any], paths: dict[tuple[int, str], Divert]) -> Any:
    @functools.wraps(function, updated=())
    def diverted(*args: Any, **kwargs: Any) -> Any:
        given = list(args)
        is_relative_to_a_descriptor = any(name.endswith("dir_fd") and kwargs[name] is not None for name in kwargs)
        for (position, name), change in () if is_relative_to_a_descriptor else paths.items():
            if position < len(given):
                given[position] = change(view, given[position])
            elif name in kwargs:
                kwargs[name] = change(view, kwargs[name])
        return function(*given, **kwargs)

    return diverted


def _opening(view: Overlay, real: Callable[..., Any]) -> Any:
    def open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("opener"):  # it ends in `os.open`
            return real(file, mode, *args, **kwargs)
        change = MAKE if "x" in mode else WRITE if "w" in mode else CHANGE if {"a", "+"} & set(mode) else READ
        return real(change(view, file), mode, *args, **kwargs)

    return open


def _opening_by_flags(view: Overlay, real: Callable[..., int]) -> Any:
    def open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        writes = flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
        change = MAKE if flags & os.O_EXCL else WRITE if flags & os.O_TRUNC else CHANGE if writes else READ
        return real(change(view, path) if dir_fd is None else path, flags, mode, dir_fd=dir_fd)

    return open


class _Entries:
    """What `os.scandir` returns: an iterator that is its own context."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = iter(entries)

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> Any:
        return next(self.entries)

    def close(self, *_: object) -> None:
        self.entries = iter(())

    __enter__, __exit__ = __iter__, close


def _scanning(view: Overlay, real: Callable[..., Any]) -> Any:
    def scandir(path: Any = None) -> Any:
        *copies, last = view.folders("." if path is None else path)
        if not copies:
            return real(last)
        entries = {each.name: each for each in real(copies[0])}
        kept = (each for each in real(last) if view.shows_real(each.path))
        return _Entries([*(entries | {e.name: e for e in kept if e.is_dir() or e.name not in entries}).values()])

    return scandir


def _listing(view: Overlay, real: Callable[..., Any]) -> Any:
    def listdir(path: Any = None) -> Any:
        return [each.name for each in os.scandir(path)] if view.covers("." if path is None else path) else real(path)

    return listdir

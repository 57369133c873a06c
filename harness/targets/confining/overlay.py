"""A view of the file system in which every change lands in a scratch folder, and can be read back from there."""

import errno
import os
import shutil
from dataclasses import dataclass, field
from os import lstat, stat  # the real ones: the functions of `os` are about to look through this view
from pathlib import PurePath
from stat import S_ISDIR
from typing import Any

copy_real, make_real, open_real = shutil.copyfileobj, os.mkdir, open


@dataclass(frozen=True)
class Overlay:
    root: str
    free: tuple[str, ...]  # folders that are written in place. The root lies in one
    removed: set[str] = field(default_factory=set)

    def covers(self, path: Any) -> bool:
        """False also for a file descriptor or an open file."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return False
        return not any(_within(_absolute(path), folder) for folder in self.free)

    def copy_of(self, path: Any) -> str:
        drive, rest = os.path.splitdrive(_absolute(path))
        return os.path.join(self.root, drive.strip(":\\/"), rest.lstrip(os.sep))

    def shows_real(self, path: Any) -> bool:
        return _exists(path) and not any(_within(_absolute(path), each) for each in self.removed)

    def to_read(self, path: Any) -> Any:
        if not self.covers(path):
            return path
        copy = self.copy_of(path)
        if self.shows_real(path):
            return copy if _exists(copy) and not _is_folder(copy) else path
        return copy if _exists(copy) or _exists(path) else path

    def to_write(self, path: Any, keep: bool = False) -> Any:
        """With `keep`, the copy starts with what the real file holds."""
        if not self.covers(path):
            return path
        copy, folder = self.copy_of(path), os.path.dirname(_absolute(path))
        if not _is_folder(self.to_read(folder)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        _make_folders(copy if _is_folder(self.to_read(path)) else os.path.dirname(copy))
        if keep and not _exists(copy) and self.shows_real(path):
            with open_real(path, "rb") as real, open_real(copy, "wb") as new:
                copy_real(real, new)
        return copy

    def to_make(self, path: Any) -> Any:
        """For what must not exist yet."""
        if self.covers(path) and _exists(self.to_read(path)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        return self.to_write(path)

    def to_move(self, path: Any) -> Any:
        """For what is about to be renamed."""
        return self._hiding(path, self.to_write(path, keep=True))

    def to_remove(self, path: Any) -> Any:
        """A real file gets an empty copy, for the caller to remove."""
        copy = self.to_write(path)
        if self.covers(path) and self.shows_real(path) and not _exists(copy):
            open_real(copy, "wb").close()
        return self._hiding(path, copy)

    def folders(self, path: Any) -> list[Any]:
        """Those whose entries make up this one, the copy first."""
        if self.covers(path) and self.shows_real(path) and _is_folder(self.copy_of(path)):
            return [self.copy_of(path), path]
        return [self.to_read(path)]

    def _hiding(self, path: Any, copy: Any) -> Any:
        if self.covers(path) and _exists(path):
            self.removed.add(_absolute(path))
        return copy


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)


def _exists(path: Any) -> bool:
    try:
        lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _is_folder(path: Any) -> bool:
    try:
        return S_ISDIR(stat(path).st_mode)
    except (OSError, ValueError):
        return False


def _make_folders(path: str) -> None:
    for folder in [*reversed(PurePath(path).parents), PurePath(path)]:
        if not _exists(folder):
            make_real(folder)

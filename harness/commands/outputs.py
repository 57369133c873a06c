"""The files that the commands write. Each place is tried before the run, which may be long."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..reports.data import Data, by_submission
from ..reports.sheet import page_names, sheet
from ..targets.errors import TargetError

INDEX = ".safetensors.index.json"


@dataclass(frozen=True)
class Outputs:
    html: Path | None
    csv: Path | None
    feedback: Path | None
    overwrite: bool = False

    def prepare(self) -> None:
        for flag, path, suffixes in ("--html", self.html, (".html", ".htm")), ("--csv", self.csv, (".csv",)):
            if path and path.suffix.lower() not in suffixes:  # `--html a.py b.py` must not overwrite a.py
                raise TargetError(f"{flag} takes a file that ends in {suffixes[0]}, not {path}.")
            if path and not path.parent.is_dir():
                raise TargetError(f"Cannot write {path}: there is no folder {path.parent}.")
            if path:
                with _writing(path), path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
                    pass
        if self.csv:  # a teacher may have edited it
            _require_room(self.csv, self.overwrite)
        if self.feedback:
            with _writing(self.feedback):
                self.feedback.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.feedback).close()

    def write(self, reports: list[Data], marking: bool) -> None:
        submissions = by_submission(reports)
        pages = {name: self.feedback / page for name, page in page_names(submissions).items()} if self.feedback else {}
        if self.csv:
            with _writing(self.csv):  # Excel reads UTF-8 only after a byte order mark
                self.csv.write_text(sheet(submissions, pages), encoding="utf-8-sig", newline="")
        for name, path in pages.items():
            _write_page(path, submissions[name])
        if self.html:
            _write_page(self.html, reports, marking)


@contextlib.contextmanager
def staged_weights(file: Path, overwrite: bool) -> Iterator[Path]:
    """A folder beside the file. The file or the index of shards that is left there replaces the old in one step."""
    if file.suffix != ".safetensors":
        raise TargetError(f"--out takes a file that ends in .safetensors, not {file}.")
    both = file, index_of(file)
    for each in both:
        _require_room(each, overwrite)
    with _writing(file), tempfile.TemporaryDirectory(".partial", f".{file.name}.", file.parent.absolute()) as folder:
        yield Path(folder)
        if new := next((each for each in both if Path(folder, each.name).exists()), None):
            _require_room(new, overwrite)
            _move_into_place(Path(folder), new, [*_own_shards(file), *(each for each in both if each != new)])


def _move_into_place(folder: Path, last: Path, outdated: list[Path]) -> None:
    written, plain = sorted(folder.iterdir(), key=lambda each: each.name == last.name), folder / "plain"
    plain.touch()  # safetensors makes its files private, whatever the umask
    for each in written:
        shutil.copymode(last if last.exists() else plain, each)
        each.replace(last.with_name(each.name))
    for each in outdated:
        each.unlink(missing_ok=True)


def index_of(file: Path) -> Path:
    return file.with_name(file.stem + INDEX)


def shards_of(index: Path) -> list[Path]:
    return [index.with_name(name) for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def _own_shards(file: Path) -> list[Path]:
    """Those that an earlier `transfer` wrote for this file. Any others may be somebody's only copy."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        is_own = re.compile(rf"{re.escape(file.stem)}-\d{{5}}-[0-9a-f]{{8}}\.safetensors").fullmatch
        return [each for each in shards_of(index_of(file)) if is_own(each.name)]
    return []


def _require_room(file: Path, overwrite: bool) -> None:
    if os.path.lexists(file) and not overwrite:
        raise TargetError(f"{file} exists already. To replace it, pass --overwrite.")


def _write_page(path: Path, reports: list[Data], marking: bool = False) -> None:
    from ..reports import page  # which imports NumPy

    with _writing(path):
        path.write_text(page.whole(reports, marking), encoding="utf-8")


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TargetError(f"Cannot write {path}: {error.strerror}.") from None

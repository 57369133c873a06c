"""The files that `check` writes. Each place is tried before the run, which may be long."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..reports.data import Data, by_submission
from ..reports.sheet import page_names, sheet
from ..targets.errors import TargetError


@dataclass(frozen=True)
class Outputs:
    html: Path | None
    csv: Path | None
    feedback: Path | None

    def prepare(self) -> None:
        for flag, path, suffixes in ("--html", self.html, (".html", ".htm")), ("--csv", self.csv, (".csv",)):
            if path and path.suffix.lower() not in suffixes:  # `--html a.py b.py` must not overwrite a.py
                raise TargetError(f"{flag} takes a file that ends in {suffixes[0]}, not {path}.")
            if path and not path.parent.is_dir():
                raise TargetError(f"Cannot write {path}: there is no folder {path.parent}.")
            if path:
                with _writing(path), path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
                    pass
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

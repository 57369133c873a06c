"""A class's work as students hand it in: zipped, and with drafts and the starter file beside it."""

import contextlib
import itertools
import json
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..reports.data import Data, failure, listed, worst
from ..reports.wording import some
from . import pretrained
from .errors import TargetError
from .loading.folders import PASSED_OVER, Group, groups, sources

LARGEST_FILE, LARGEST_WORK = 20_000_000, 200_000_000  # bytes, unpacked. A larger file is data, and is left out
MOST_ATTEMPTS = 6
DRAFT = re.compile(r"(?<![a-z])(old|backup|bak|copy|draft|orig(inal)?|starter|template|skeleton|stub)(?![a-z])|副本")
Renaming = Callable[[list[Data]], list[Data]]


@dataclass(frozen=True)
class Attempt:
    """One choice among files that define the same modules."""

    groups: tuple[Group, ...]
    taken: tuple[str, ...]  # the files that had a rival
    left_out: tuple[str, ...]


def submissions(targets: list[str], *others: str | Path | None) -> list[str]:
    """A folder on its own holds the class's work. The solution and the outputs may lie among it."""
    is_a_class = len(targets) == 1 and os.path.isdir(targets[0])
    if is_a_class:
        entries = sorted(Path(targets[0]).iterdir())
        targets = [str(each) for each in entries if each.name[0] != "." and each.name not in PASSED_OVER]
    ours = {os.path.realpath(each) for each in others if each}
    if is_a_class or len(targets) > 1:
        targets = [each for each in dict.fromkeys(targets) if os.path.realpath(each) not in ours]
    if not targets:
        raise TargetError("There is no submission: the folder is empty.")
    return targets


def is_a_bundle(target: str) -> bool:
    return (os.path.isdir(target) and not pretrained.names_one(target)) or _is_zip(Path(target))


@contextlib.contextmanager
def unpacked(target: str) -> Iterator[tuple[Path, Renaming]]:
    """A folder with the work, and what gives reports on that folder the paths that the teacher knows."""
    path = Path(target)
    archives = [path] if path.is_file() else sorted(filter(_is_zip, path.rglob("*")))
    if not archives or (path.is_dir() and any(map(_is_work, groups(path)))):
        yield path, lambda reports: reports
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        for archive in archives:
            _unpack(archive, folder / archive.relative_to(path))
        old, new = (json.dumps(str(each))[1:-1] for each in (folder, path))
        yield folder, lambda reports: json.loads(json.dumps(reports).replace(old, new))


def _is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as opened:
            members = [each for each in opened.infolist() if each.file_size <= LARGEST_FILE]
            if sum(each.file_size for each in members) > LARGEST_WORK:
                raise TargetError(f"{archive} unpacks to over {LARGEST_WORK // 10**6} MB.")
            opened.extractall(folder, members)
    except (zipfile.BadZipFile, zlib.error, OSError, RuntimeError) as error:  # the last for a password
        raise TargetError(f"{archive} cannot be unpacked: {error}") from None


def attempts(folder: Path, together: bool) -> list[Attempt]:
    """`together` makes one group of each attempt's files, so that one process holds them all to the solution."""
    if not any(sources(folder)):
        raise TargetError("It holds no Python file and no notebook.")
    found = groups(folder)
    kept = [one for one in found if _is_work(one) or not any(one.names & o.names for o in found if _is_work(o))]
    families: list[list[Group]] = []
    for group in kept:
        rivals = next((each for each in families if _are_rivals(group, each[0])), None)
        if rivals:
            rivals.append(group)
        else:
            families.append([group])
    if len(choices := list(itertools.islice(itertools.product(*families), MOST_ATTEMPTS + 1))) > MOST_ATTEMPTS:
        files = [group.files[0] for family in families if len(family) > 1 for group in family]
        raise TargetError(f"It is unclear which of these files is the work: {some(files, 8)}.")
    return [_attempt(choice, found, together) for choice in choices]


def _is_work(group: Group) -> bool:
    return not (group.is_unfinished or DRAFT.search(Path(group.files[0]).stem.lower()))


def _are_rivals(one: Group, other: Group) -> bool:
    return bool(one.names and other.names) and (one.names <= other.names or other.names <= one.names)


def _attempt(choice: tuple[Group, ...], found: list[Group], together: bool) -> Attempt:
    others = [each for each in found if each not in choice]
    taken = tuple(each.files[0] for each in choice if any(each.names & other.names for other in others))
    files, scripts = (tuple(file for each in choice for file in getattr(each, key)) for key in ("files", "scripts"))
    return Attempt((Group(files, scripts),) if together else choice, taken, tuple(each.files[0] for each in others))


def chosen(target: str, reports: Mapping[Attempt, list[Data]]) -> list[Data]:
    """The reports on the first attempt, unless the choice would decide the mark."""
    verdicts = {", ".join(attempt.taken): worst(found) for attempt, found in reports.items() if found}
    if len(set(verdicts.values())) > 1:
        each = "; ".join(f"{files}: {verdict}" for files, verdict in verdicts.items())
        return [listed(failure(target, f"It is unclear which file is the work ({each})."), target)]
    attempt, found = next(iter(reports.items()))
    if found and attempt.left_out:
        found[0]["warnings"].append(f"{some(attempt.taken, 4)} was marked, and not {some(attempt.left_out, 4)}.")
    return found

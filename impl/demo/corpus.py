"""Read a file of sentence pairs: tab-separated or .csv, with a column of sources and one of targets."""

import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from .errors import InputError
from .rows import SEPARATORS, Row, Separator, csv_rows, separator_of, tsv_rows
from .text import clean

MAX_BYTES = 100 * 10**6
_DECLARED = {f"sep={mark}": name for name, mark in SEPARATORS.items()}  # a first line that is meant for Excel
_NUMBER = re.compile(r"[-+#]?\d[\d.,' ]*")


class Pair(NamedTuple):
    line: int
    source: str
    target: str


def read_pairs(
    path: Path,
    *,
    header: bool = False,
    swap: bool = False,
    columns: tuple[int, int] | None = None,
    encoding: str = "utf-8",
    separator: Separator | None = None,
) -> list[Pair]:
    """`columns` count from 1. Without them the first two are taken, unless one of those holds numbers."""
    data = _read(path)
    try:
        text = decode(data, path, encoding=encoding)
    except LookupError:
        raise InputError(f"--encoding is {encoding}, expected a name such as utf-8, gbk or utf-16") from None
    except InputError as error:
        raise InputError(f"{error}, or name its encoding, as in --encoding gbk for Chinese Excel") from None
    lines = io.StringIO(text, newline=None).readlines()
    if lines and (declared := _DECLARED.get(lines[0].strip(" \n"))):
        lines[0], separator = "\n", separator or declared
    is_csv = path.suffix.lower() == ".csv"
    separator = separator or (separator_of(lines, path) if is_csv else "tab")
    split = csv_rows(lines, path, separator) if is_csv or separator != "tab" else tsv_rows(lines)
    rows = [row for row in split if any(map(clean, row.fields))]
    pairs = [_pair(row, columns or (1, 2), separator, path) for row in rows]  # a header too, to show a title line
    first = int(header)
    if not pairs[first:]:
        raise InputError(f"{path} is empty; expected one sentence pair on each line")
    if not columns:
        _refuse_numbers(rows[first:], path)
    return [
        Pair(line, target, source) if swap else Pair(line, source, target) for line, source, target in pairs[first:]
    ]


def decode(data: bytes, name: object, first_line: int = 1, encoding: str = "utf-8") -> str:
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, errors="replace")
    else:
        before, nul, _ = text.partition("\0")  # UTF-16 text can be valid UTF-8, with a NUL beside each letter
        if not nul:
            return text
    line = first_line + before.count("\n")
    raise InputError(f"{name}, line {line}: not {encoding.upper()}; save it with the {encoding.upper()} encoding")


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        data = b""
        while len(data) <= MAX_BYTES and (chunk := file.read(max(len(data), 2**16))):  # a pipe has no size to ask for
            data += chunk
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB")
    return data


def _pair(row: Row, columns: tuple[int, int], separator: Separator, path: Path) -> Pair:
    source, target = (clean(row.fields[column - 1]) if column <= len(row.fields) else "" for column in columns)
    if source and target:
        return Pair(row.line, source, target)
    message = f"{path}, line {row.line}: no {'target' if source else 'source'}"
    if columns != (1, 2):
        raise InputError(f"{message} in column {columns[bool(source)]}, where {separator}s give {len(row.fields)}")
    message += f"; expected a source, a {separator} and a target"
    others = [name for name, mark in SEPARATORS.items() if name != separator and mark in row.fields[0]]
    if others and len(row.fields) == 1:
        message += f", but found a {others[0]} (if all rows have one, pass --separator {others[0]})"
    raise InputError(message)


def _refuse_numbers(rows: list[Row], path: Path) -> None:
    """Tatoeba's own export has an id before each sentence, and a model would learn to translate the ids."""
    counts = Counter(i for row in rows for i, field in enumerate(row.fields, 1) if _NUMBER.fullmatch(field.strip()))
    numeric = {column for column, count in counts.items() if 2 * count > len(rows)}
    if chosen := sorted(numeric & {1, 2}):
        line, fields = rows[-1]
        others = [column for column in range(1, len(fields) + 1) if column not in numeric]
        source, target = others[:2] if len(others) > 1 else (1, 2)
        raise InputError(
            f"{path}: column {chosen[0]} holds numbers, not sentences (line {line} has {fields[chosen[0] - 1]:.20});"
            f" name the columns of the source and the target, as in --columns {source},{target}"
        )

"""Read a file of sentence pairs: UTF-8, tab-separated or .csv, source then target."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import InputError
from .text import clean

MAX_BYTES = 100 * 10**6
_SEPARATORS = {"\t": "tab", ";": "semicolon", ",": "comma"}
# A spreadsheet saves `"Hi," I said.` as `"""Hi,"" I said."`. No sentence looks like that.
_QUOTED_WITH_QUOTES = re.compile(r'"(?:[^"]*"")+[^"]*"')
# Other programs quote every sentence of the file.
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_QUOTED_ROW = re.compile(r' *"[^\t]*" *\t *"[^\t]*" *(?:\t|$)')


class Pair(NamedTuple):
    line: int
    source: str
    target: str


def read_pairs(path: Path, *, header: bool = False, swap: bool = False) -> list[Pair]:
    with path.open("rb") as file:
        data = b""
        while len(data) <= MAX_BYTES and (chunk := file.read(max(len(data), 2**16))):  # a pipe has no size to ask for
            data += chunk
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB")
    lines = io.StringIO(decode(data, path), newline=None)
    is_csv = path.suffix.lower() == ".csv"
    pairs = []
    for line, fields in _csv_rows(lines, path) if is_csv else _tsv_rows(lines):
        if not any(map(clean, fields)):
            continue
        source, target = map(clean, [*fields, ""][:2])
        if not (source and target):  # in a header too: there it shows a title line or an index column
            raise InputError(f"{path}, line {line}: {_what_is_missing(source, fields, is_csv)}")
        pairs.append(Pair(line, target, source) if swap else Pair(line, source, target))
    pairs = pairs[1:] if header else pairs
    if not pairs:
        raise InputError(f"{path} is empty; expected one sentence pair on each line")
    return pairs


def decode(data: bytes, name: object, first_line: int = 1) -> str:
    try:
        # UTF-16 text can be valid UTF-8 with a NUL beside each letter, so a NUL counts as a bad byte.
        return data.replace(b"\0", b"\xff").decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = first_line + error.object.count(b"\n", 0, error.start)
        raise InputError(f"{name}, line {line}: not UTF-8; save it with the UTF-8 encoding") from None


def _what_is_missing(source: str, fields: list[str], is_csv: bool) -> str:
    separator = "comma" if is_csv else "tab"
    found = [name for mark, name in _SEPARATORS.items() if name != separator and not fields[1:] and mark in fields[0]]
    message = f"no {'target' if source else 'source'}; expected a source, a {separator} and a target"
    return f"{message}, but found a {found[0]} (.csv files take commas, all others tabs)" if found else message


def _tsv_rows(lines: io.StringIO) -> Iterator[tuple[int, list[str]]]:
    """Quotes are part of the sentence, unless a program has evidently added them."""
    quoted = _QUOTED if all(map(_QUOTED_ROW.match, filter(str.strip, lines))) else _QUOTED_WITH_QUOTES
    lines.seek(0)
    for line, text in enumerate(lines, start=1):
        fields = text.rstrip("\n").split("\t")
        yield line, [f[1:-1].replace('""', '"') if quoted.fullmatch(f) else f for f in map(str.strip, fields)]


def _csv_rows(lines: io.StringIO, path: Path) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((text.rstrip() + "\n" for text in lines), skipinitialspace=True, strict=True)
    line, columns = 1, 0
    try:
        for fields in reader:
            if any(fields):
                columns = columns or len(fields)
            if any(fields[max(columns, 2) :]):  # most likely a sentence cut at its own comma
                raise csv.Error(f"{len(fields)} columns where the first row has {columns}")
            yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}; in CSV, put a sentence that has commas or quotes"
            " inside double quotes, and double its own quotes"
        ) from None

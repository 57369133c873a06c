"""Cut the lines of a table into fields, undoing the quotes that programs add."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from .errors import InputError

Separator = Literal["tab", "comma", "semicolon"]
SEPARATORS: dict[Separator, str] = {"tab": "\t", "comma": ",", "semicolon": ";"}
# A spreadsheet saves `"Hi," I said.` as `"""Hi,"" I said."`. No sentence looks like that.
_QUOTED_WITH_QUOTES = re.compile(r'"(?:[^"]*"")+[^"]*"')
# Other programs quote every sentence of the file.
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_QUOTED_ROW = re.compile(r' *"[^\t]*" *\t *"[^\t]*" *(?:\t|$)')


class Row(NamedTuple):
    line: int
    fields: list[str]


def separator_of(lines: list[str], path: Path) -> Separator:
    """The one that splits the most of the first rows. Sentences hold commas and semicolons, but no tabs."""

    def rows_split(name: Separator) -> int:
        sample = [line[:10_000] for line in lines[:1000]]
        rows = (next(csv.reader([line], delimiter=SEPARATORS[name], skipinitialspace=True)) for line in sample)
        return sum(len([field for field in row if field.strip()]) > 1 for row in rows)

    counts = {name: rows_split(name) for name in SEPARATORS}
    best = max(counts, key=counts.__getitem__)
    if best == "comma" and counts["comma"] == counts["semicolon"]:
        raise InputError(f"{path}: commas and semicolons both split its rows; pass --separator comma or semicolon")
    return best if counts[best] else "comma"


def tsv_rows(lines: list[str]) -> Iterator[Row]:
    """Quotes are part of the sentence, unless a program has evidently added them."""
    quoted = _QUOTED if all(map(_QUOTED_ROW.match, filter(str.strip, lines))) else _QUOTED_WITH_QUOTES
    for line, text in enumerate(lines, start=1):
        fields = text.rstrip("\n").split("\t")
        yield Row(line, [f[1:-1].replace('""', '"') if quoted.fullmatch(f) else f for f in map(str.strip, fields)])


def csv_rows(lines: list[str], path: Path, separator: Separator) -> Iterator[Row]:
    stripped = (text.rstrip() + "\n" for text in lines)
    reader = csv.reader(stripped, delimiter=SEPARATORS[separator], skipinitialspace=True, strict=True)
    line, columns = 1, 0
    try:
        for fields in reader:
            if any(fields):
                columns = columns or len(fields)
            if any(fields[max(columns, 2) :]):  # most likely a sentence cut at its own comma
                raise csv.Error(f"{len(fields)} columns where the first row has {columns}")
            yield Row(line, fields)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: {error}; in CSV, put a sentence that has {separator}s or quotes"
            " inside double quotes, and double its own quotes"
        ) from None

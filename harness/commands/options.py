"""The options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..core.clause import KINDS
from ..reports.formats import FORMATS

HINTS = "Hints"
Kinds = StrEnum("Kinds", KINDS)  # type: ignore[misc]
Kind = Annotated[Kinds | None, Option(metavar="KIND", help=f"One of {', '.join(KINDS)}.", rich_help_panel=HINTS)]
Heads = Annotated[int | None, Option(min=1, metavar="N", help="The number of heads.", rich_help_panel=HINTS)]
PadId = Annotated[int | None, Option(min=0, metavar="ID", help="The padding token.", rich_help_panel=HINTS)]
Allow = Annotated[
    list[str] | None,
    Option(metavar="CAUSE", help="A fault that is meant, or an unchecked part.", rich_help_panel=HINTS),
]
Example = Annotated[
    str | None, Option(metavar="FILE.py:EXPR", help="The arguments of one valid call.", rich_help_panel=HINTS)
]
Longest = Annotated[int | None, Option(min=1, metavar="N", help="The positions of the longest call.")]
Json = Annotated[bool, Option("--json", help="Print JSON instead of text.")]
Page = Annotated[Path | None, Option(metavar="FILE", dir_okay=False, help="Also write a page.")]
Formats = StrEnum("Formats", [*FORMATS])  # type: ignore[misc]
Format = Annotated[Formats | None, Option(metavar="FORMAT", help=f"One of {', '.join(FORMATS)}.")]
Timeout = Annotated[int, Option(min=1, max=10**6, metavar="SECONDS", help="For the whole command.")]
Target = Annotated[str, Argument(metavar="TARGET", help="file.py:EXPR or package.module:EXPR")]

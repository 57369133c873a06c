"""The options that several commands share."""

from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from ..core.clause import KINDS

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
Timeout = Annotated[int, Option(min=1, max=10**6, metavar="SECONDS", help="For each import and each module.")]
Target = Annotated[str, Argument(metavar="TARGET", help="file.py:EXPR or package.module:EXPR")]

"""How a command prints, and how it gives up."""

import sys
from collections.abc import Sequence
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from ..reports import terminal
from ..reports.data import Data
from ..reports.formats import FORMATS
from ..reports.wording import visible


def width() -> int:
    console = Console()
    return min(console.width, terminal.WIDTH) if console.is_terminal else terminal.WIDTH


def show(text: Text) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names may not fit its encoding
    console = Console(soft_wrap=True)
    with console.capture() as capture:  # Rich itself would exit 1 on a closed pipe
        console.print(text)
    print(capture.get(), end="", flush=True)


def present(reports: Sequence[Data], output_format: str | None) -> None:
    """All at once, for people or for a tool."""
    if not output_format:
        show(Text("\n\n").join(terminal.report(each, width()) for each in reports))
    elif text := FORMATS[output_format](reports):
        show(Text(text))


def fail(*lines: str) -> NoReturn:
    print("Error:", "\n".join(map(visible, lines)), file=sys.stderr)
    raise typer.Exit(2)

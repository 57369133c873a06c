"""How a command prints, and how it gives up."""

import sys
from typing import NoReturn

import typer
from rich.console import Console
from rich.text import Text

from ..reports import terminal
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


def fail(*lines: str) -> NoReturn:
    print("Error:", "\n".join(map(visible, lines)), file=sys.stderr)
    raise typer.Exit(2)

"""The `transformer-spec` command. Nothing here imports torch until a command needs it."""

import json
import sys
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.text import Text
from typer import Argument, Option

from .commands.checking import check_target
from .commands.isolation import Stopped, isolated
from .comparing.result import Result
from .core.clause import KINDS
from .reports import terminal
from .reports.data import EXIT_CODES, VERSION, Data, without_pictures, worst
from .reports.wording import visible

HINTS = "Hints"
Kinds = StrEnum("Kinds", KINDS)  # type: ignore[misc]
Kind = Annotated[Kinds | None, Option(metavar="KIND", help=f"One of {', '.join(KINDS)}.", rich_help_panel=HINTS)]
Heads = Annotated[int | None, Option(min=1, metavar="N", help="The number of heads.", rich_help_panel=HINTS)]
PadId = Annotated[int | None, Option(min=0, metavar="ID", help="The padding token.", rich_help_panel=HINTS)]
Allow = Annotated[
    list[str] | None, Option(metavar="CAUSE", help="A fault that is meant. Can be repeated.", rich_help_panel=HINTS)
]
Timeout = Annotated[int, Option(min=1, max=10**6, metavar="SECONDS", help="For each import and each module.")]
Target = Annotated[str, Argument(metavar="TARGET", help="file.py:EXPR or package.module:EXPR")]
Folder = Annotated[Path, Argument(metavar="DIR", help="The baseline's folder.")]

app = typer.Typer(add_completion=False, no_args_is_help=True)


def _version(asked: bool) -> None:
    if asked:
        print(f"transformer-spec {version('transformer-spec')}")
        raise typer.Exit


@app.callback()
def main(_: Annotated[bool, Option("--version", callback=_version, help="Show the version and exit.")] = False) -> None:
    """Check any PyTorch Transformer against an executable specification."""


@app.command()
def check(
    targets: Annotated[list[str], Argument(metavar="TARGET", help="file.py, file.py:EXPR or package.module:EXPR")],
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of text.")] = False,
    html: Annotated[Path | None, Option(metavar="FILE", dir_okay=False, help="Also write a page.")] = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="List every clause and every place.")] = False,
    timeout: Timeout = 300,
    kind: Kind = None,
    heads: Heads = None,
    pad_id: PadId = None,
    allow: Allow = None,
) -> None:
    """Check modules and name their faults. A target's code is executed.

    EXPR is an instance, a factory, a class or a call such as "Attention(512, 8)".
    Exits 0 if all conform or are variants, 1 if any deviates, and otherwise 2.
    """
    if html and html.suffix.lower() not in (".html", ".htm"):  # `--html a.py b.py` must not overwrite a.py
        _fail(f"--html takes a file that ends in .html, not {html}.")
    if html and not html.parent.is_dir():
        _fail(f"Cannot write {html}: there is no folder {html.parent}.")
    hints = {"kind": kind and kind.value, "heads": heads, "pad_id": pad_id, "allow": tuple(allow or ())}
    reports: list[Data] = []
    for target in targets:
        found = check_target(target, hints, timeout)
        if not as_json:
            texts = [terminal.report(report, _width(), verbose) for report in found if not report["part_of"]]
            _show(Text("\n" if reports else "") + Text("\n\n").join(texts))
        reports += found
    verdict = worst(reports)
    if as_json:
        print(
            json.dumps({"version": VERSION, "verdict": verdict, "reports": [*map(without_pictures, reports)]}, indent=2)
        )
    elif len(reports) > 1:
        _show(Text("\n") + terminal.summary(reports, _width()))
    if html:
        _write_page(html, reports)
    raise typer.Exit(EXIT_CODES[verdict])


@app.command()
def record(
    target: Target,
    directory: Folder,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the baseline that DIR holds.")] = False,
    timeout: Timeout = 1800,
    heads: Heads = None,
    pad_id: PadId = None,
) -> None:
    """Store what a module computes, before a refactor. The target's code is executed.

    Exits 0 if the baseline was written, and otherwise 2.
    """
    _gate("record", target, str(directory), {"heads": heads, "pad_id": pad_id}, overwrite, timeout=timeout)


@app.command()
def verify(
    target: Target, directory: Folder, timeout: Timeout = 1800, heads: Heads = None, pad_id: PadId = None
) -> None:
    """Hold a module to a baseline, whatever its names, packing, layout and masks. The target's code is executed.

    Exits 0 if it behaves the same, 1 if it changed, and 2 if the baseline is missing, damaged or does not fit.
    """
    _gate("verify", target, str(directory), {"heads": heads, "pad_id": pad_id}, timeout=timeout)


@app.command()
def explain(id: Annotated[str | None, Argument(metavar="ID", help="Without one, all are listed.")] = None) -> None:
    """Print what a clause demands, or what a cause means and how to fix it."""
    from .commands import explain

    try:
        _show(explain.explain(id, _width()) if id else explain.listing(_width()))
    except LookupError as error:
        _fail(str(error))


def _gate(job: str, *arguments: object, timeout: int) -> NoReturn:
    try:
        (outcome,) = isolated(f"{__package__}.commands.gating:{job}", *arguments, timeout=timeout)
    except Stopped as error:
        _fail(str(error))
    if "error" in outcome:
        _fail(*outcome["error"].splitlines())
    result = Result(**outcome)
    _show(result.text(_width()))
    raise typer.Exit(int(result.changed))


def _write_page(path: Path, reports: list[Data]) -> None:
    from .reports import page

    try:
        path.write_text(page.whole(reports), encoding="utf-8")
    except OSError as error:
        _fail(f"Cannot write {path}: {error.strerror}.")


def _width() -> int:
    console = Console()
    return min(console.width, terminal.WIDTH) if console.is_terminal else terminal.WIDTH


def _show(text: Text) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # names may not fit its encoding
    Console(soft_wrap=True).print(text)


def _fail(*lines: str) -> NoReturn:
    print("Error:", "\n".join(map(visible, lines)), file=sys.stderr)
    raise typer.Exit(2)

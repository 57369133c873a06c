"""The `transformer-spec` command. Nothing here imports torch until a command needs it."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from .commands import gates
from .commands.checking import check_target
from .commands.options import Allow, Heads, Kind, PadId, Timeout
from .commands.screen import fail, show, width
from .reports import terminal
from .reports.data import EXIT_CODES, VERSION, Data, without_pictures, worst

app = typer.Typer(add_completion=False, no_args_is_help=True)
app.add_typer(gates.app)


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
        fail(f"--html takes a file that ends in .html, not {html}.")
    if html and not html.parent.is_dir():
        fail(f"Cannot write {html}: there is no folder {html.parent}.")
    hints = {"kind": kind and kind.value, "heads": heads, "pad_id": pad_id, "allow": tuple(allow or ())}
    reports: list[Data] = []
    for target in targets:
        found = check_target(target, hints, timeout)
        if not as_json:
            texts = [terminal.report(report, width(), verbose) for report in found if not report["part_of"]]
            show(Text("\n" if reports else "") + Text("\n\n").join(texts))
        reports += found
    verdict = worst(reports)
    if as_json:
        print(
            json.dumps({"version": VERSION, "verdict": verdict, "reports": [*map(without_pictures, reports)]}, indent=2)
        )
    elif len(reports) > 1:
        show(Text("\n") + terminal.summary(reports, width()))
    if html:
        _write_page(html, reports)
    raise typer.Exit(EXIT_CODES[verdict])


@app.command()
def explain(id: Annotated[str | None, Argument(metavar="ID", help="Without one, all are listed.")] = None) -> None:
    """Print what a clause demands, or what a cause means and how to fix it."""
    from .commands import explain

    try:
        show(explain.explain(id, width()) if id else explain.listing(width()))
    except LookupError as error:
        fail(str(error))


def _write_page(path: Path, reports: list[Data]) -> None:
    from .reports import page

    try:
        path.write_text(page.whole(reports), encoding="utf-8")
    except OSError as error:
        fail(f"Cannot write {path}: {error.strerror}.")

"""The commands `record` and `verify`. Nothing here imports torch: their work is done in `gating`."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from ..comparing.result import Result
from .isolation import Stopped, isolated
from .options import Heads, PadId, Target, Timeout
from .screen import fail, show, width

Folder = Annotated[Path, Argument(metavar="DIR", help="The baseline's folder.")]

app = typer.Typer()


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


def _gate(job: str, *arguments: object, timeout: int) -> NoReturn:
    try:
        (outcome,) = isolated(f"{__package__}.gating:{job}", *arguments, timeout=timeout)
    except Stopped as error:
        fail(str(error))
    if "error" in outcome:
        fail(*outcome["error"].splitlines())
    result = Result(**outcome)
    show(result.text(width()))
    raise typer.Exit(int(result.changed))

"""The commands `record`, `verify`, `compare` and `transfer`. Nothing here imports torch: `gating` does their work."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

from ..comparing import folder
from ..comparing.result import EXIT_CODES, NOT_CHECKED, UNCHECKED, Result, Unusable
from ..targets.errors import TargetError
from ..targets.isolation import Stopped, isolated
from .options import Allow, Example, Heads, Json, Longest, PadId, Page, Target, Timeout
from .outputs import Outputs, staged_weights
from .screen import fail, show, width

FORMS = "file.py:EXPR, package.module:EXPR, hf:NAME or a transformers folder"
Folder = Annotated[Path, Argument(metavar="DIR", help="The baseline's folder.")]
Original = Annotated[str, Argument(metavar="ORIGINAL", help=FORMS)]
Port = Annotated[str, Argument(metavar="PORT", help="Likewise.")]
Weights = Annotated[Path | None, Option(metavar="FILE", help="The original's safetensors: a file or a folder.")]
PortWeights = Annotated[Path | None, Option(metavar="FILE", help="Likewise for the port.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is there.")]

app = typer.Typer()


@app.command()
def record(
    target: Target,
    directory: Folder,
    overwrite: Overwrite = False,
    longest: Longest = None,
    as_json: Json = False,
    timeout: Timeout = 1800,
    heads: Heads = None,
    pad_id: PadId = None,
    example: Example = None,
    allow: Allow = None,
) -> None:
    """Store what a module computes, before a refactor. The target's code is executed.

    Exits 0 if the baseline was written, and otherwise 2.
    """
    hints = {"heads": heads, "pad_id": pad_id, "example": example, "allow": allow or [], "longest": longest}
    with _refusals(as_json), tempfile.TemporaryDirectory() as staging:
        folder.require_room(directory, overwrite)
        result = _run("record", [target, str(directory), hints, overwrite, Path(staging)], timeout, staging)
        folder.copy(Path(staging), directory, overwrite)
    _conclude(result, as_json)


@app.command()
def verify(
    target: Target,
    directory: Folder,
    as_json: Json = False,
    timeout: Timeout = 1800,
    heads: Heads = None,
    pad_id: PadId = None,
    example: Example = None,
    allow: Allow = None,
) -> None:
    """Hold a module to a baseline, whatever its names, packing, layout and masks. The target's code is executed.

    Exits 0 if it behaves the same, 1 if it changed, and 2 if that cannot be told.
    """
    hints = {"heads": heads, "pad_id": pad_id, "example": example, "allow": allow or []}
    with _refusals(as_json):
        result = _run("verify", [target, str(directory), hints], timeout)
    _conclude(result, as_json)


@app.command()
def compare(
    original: Original,
    port: Port,
    loaded: Annotated[bool, Option("--loaded", help="Also compare the weights that they hold now.")] = False,
    weights: Weights = None,
    port_weights: PortWeights = None,
    longest: Longest = None,
    as_json: Json = False,
    html: Page = None,
    timeout: Timeout = 1800,
    heads: Heads = None,
    pad_id: PadId = None,
    example: Example = None,
) -> None:
    """Say whether a port is the same function as its original, and if not, why. Both targets' code is executed.

    Exits 0 if it is, 1 if it is not, and 2 if that cannot be told.
    """
    if (weights or port_weights) and not loaded:
        fail("Without --loaded, both get the same random weights. Pass --loaded, or leave the files out.")
    try:
        Outputs(html, None, None).prepare()
    except TargetError as error:
        fail(str(error))
    targets, hints = [(original, weights), (port, port_weights)], {"heads": heads, "pad_id": pad_id, "example": example}
    with _refusals(as_json):
        result = _run("compare", [targets, hints, loaded, longest], timeout)
    if html:
        from ..comparing.page import page  # which imports NumPy

        html.write_text(page(result), encoding="utf-8")
    _conclude(result, as_json)


@app.command()
def transfer(
    original: Original,
    port: Port,
    out: Annotated[Path, Option(metavar="FILE", dir_okay=False, help="The safetensors file to write.")],
    weights: Weights = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
    timeout: Timeout = 1800,
    heads: Heads = None,
    pad_id: PadId = None,
    example: Example = None,
) -> None:
    """Write the original's weights as a state dict of the port. Both targets' code is executed.

    Exits 0 if the file was written, 1 if the two differ, and otherwise 2.
    """
    targets, hints = [(original, weights), (port, None)], {"heads": heads, "pad_id": pad_id, "example": example}
    with _refusals(as_json), staged_weights(out, overwrite) as staging:
        result = _run("transfer", [targets, hints, out, staging], timeout, str(staging))
    _conclude(result, as_json)


def _run(job: str, arguments: list[object], timeout: int, *outputs: str) -> Result:
    (outcome,) = isolated(f"{__package__}.gating:{job}", *arguments, timeout=timeout, outputs=outputs)
    if "error" in outcome:
        raise Unusable(outcome["error"])
    return Result.from_dict(outcome)


@contextlib.contextmanager
def _refusals(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (Stopped, TargetError, Unusable) as error:
        if not as_json:
            fail(*str(error).splitlines())
        _conclude(Result("Nothing was compared", [(NOT_CHECKED, str(error))], UNCHECKED), as_json)


def _conclude(result: Result, as_json: bool) -> NoReturn:
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        show(result.text(width()))
    raise typer.Exit(EXIT_CODES[result.verdict])

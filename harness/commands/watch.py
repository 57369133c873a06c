"""The command `watch`. Nothing here imports torch."""

import os
import shlex
import tempfile
from typing import Annotated

import typer
from typer import Argument, Option

from ..reports.data import EXIT_CODES, Data, failure, listed, worst
from ..reports.waivers import unmatched
from ..targets.errors import TargetError
from ..targets.isolation import Stopped, isolated
from .options import Allow, Format, Json, Page
from .outputs import Outputs
from .screen import fail, present
from .settings import settings

JOB = f"{__name__.partition('.')[0]}.watching.script:run"
Script = Annotated[list[str] | None, Argument(metavar="SCRIPT [ARGS]", help="A file or a notebook, and its arguments.")]
Module = Annotated[bool, Option("-m", help="SCRIPT is package.module, as for `python -m`.")]
Steps = Annotated[int, Option(min=1, max=1000, metavar="N", help="The optimizer steps to watch.")]
Resume = Annotated[str | None, Option(metavar="ARGS", help="Run it again with these too, from its checkpoint.")]
Timeout = Annotated[int | None, Option(min=1, max=10**6, metavar="SECONDS", help="For each run; 600 by default.")]

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def watch(
    script: Script = None,
    module: Module = False,
    steps: Steps = 12,
    resume_with: Resume = None,
    as_json: Json = False,
    output_format: Format = None,
    html: Page = None,
    timeout: Timeout = None,
    allow: Allow = None,
) -> None:
    """Run a training script for a few steps, and name its silent bugs. What it writes is discarded.

    These options come before the script, and the script's own after it.
    Exits 0 if no law is broken, 1 if one is, and otherwise 2.
    """
    outputs = Outputs(html, None, None)
    try:
        if not script or not (module or os.path.isfile(script[0])):
            raise TargetError(f"There is no file {script[0]}." if script else "Name a script, as in: watch train.py")
        again, project = shlex.split(resume_with or ""), settings()
        outputs.prepare()
    except ValueError as error:
        fail(str(error))
    command, timeout = ["-m", *script] if module else script, timeout or project.timeout or 600
    allowed = project.hints_for(script[0], {"allow": allow or ()})["allow"]
    with tempfile.TemporaryDirectory() as scratch:
        report, states = _watched(command, steps, allowed, [], timeout, scratch)
        reports = [listed(report, script[0])]
        if resume_with is not None and states:
            resumed, _ = _watched([*command, *again], steps, allowed, states, timeout, scratch)
            reports.append(listed(resumed, f"{script[0]} {resume_with}"))
    reports = [project.without_idle_warnings(each) | {"submission": script[0]} for each in reports]
    reports[0]["warnings"] += unmatched(script[:1], reports)
    present(reports, "json" if as_json else output_format)
    try:
        outputs.write(reports, False)
    except TargetError as error:
        fail(str(error))
    raise typer.Exit(EXIT_CODES[worst(reports)])


def _watched(
    command: list[str], steps: int, allow: list[str], earlier: list[Data], timeout: int, scratch: str
) -> tuple[Data, list[Data]]:
    try:
        (outcome,) = isolated(JOB, command, steps, allow, earlier, timeout=timeout, scratch=scratch)
    except Stopped as error:
        return failure(command[0], str(error)), []
    return outcome["report"], outcome["states"]

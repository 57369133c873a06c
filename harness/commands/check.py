"""The command `check`. Nothing here imports torch."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text
from typer import Argument, Option

from ..reports import terminal
from ..reports.data import EXIT_CODES, Data, worst
from ..reports.wording import rows
from ..targets.checking import TIMEOUT, Run, check_all, held_to
from ..targets.errors import TargetError
from ..targets.isolation import cores
from ..targets.submissions import submissions
from .options import Allow, Example, Format, Heads, Json, Kind, PadId, Page
from .outputs import Outputs
from .screen import fail, present, show, width
from .settings import TABLE, settings

MARKING = "Marking"
MOST_JOBS = 8  # by default, as each holds a torch of its own
Targets = Annotated[
    list[str] | None, Argument(metavar="TARGET", help="A file, a notebook, a folder, file.py:EXPR or hf:NAME")
]
Like = Annotated[str | None, Option(metavar="SOLUTION", help="Hold each target to this one.", rich_help_panel=MARKING)]
Sheet = Annotated[
    Path | None, Option(metavar="FILE", dir_okay=False, help="Write a row for each target.", rich_help_panel=MARKING)
]
Feedback = Annotated[
    Path | None, Option(metavar="DIR", file_okay=False, help="Write a page for each target.", rich_help_panel=MARKING)
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the sheet that is there.", rich_help_panel=MARKING)]
Timeout = Annotated[
    int | None,
    Option(min=1, max=10**6, metavar="SECONDS", help=f"For each import and each module; {TIMEOUT} by default."),
]
Jobs = Annotated[
    int | None, Option(min=1, max=256, metavar="N", help="Targets at once. By default one for each core, up to 8.")
]

app = typer.Typer()


@app.command()
def check(
    targets: Targets = None,
    as_json: Json = False,
    output_format: Format = None,
    html: Page = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="List every clause and every place.")] = False,
    timeout: Timeout = None,
    jobs: Jobs = None,
    models_only: Annotated[bool, Option("--models-only", help="Pass over files that define no model.")] = False,
    like: Like = None,
    csv: Sheet = None,
    feedback: Feedback = None,
    overwrite: Overwrite = False,
    kind: Kind = None,
    heads: Heads = None,
    pad_id: PadId = None,
    example: Example = None,
    allow: Allow = None,
) -> None:
    """Check models and name their faults. A target's code is executed.

    Without a target, it takes those of pyproject.toml.
    From a bare path, only what the model needs is run, and it is built small.
    EXPR is an instance, a factory, a class or a call such as "Attention(512, 8)".
    Exits 0 if all conform or are variants, 1 if any deviates, and otherwise 2.
    """
    outputs, marking = Outputs(html, csv, feedback, overwrite), bool(like or csv or feedback)
    hints = {"kind": kind and kind.value, "heads": heads, "pad_id": pad_id, "allow": tuple(allow or ())}
    hints |= {"example": example} if example else {}
    try:
        project = settings()
        if not (targets := targets or project.targets):
            raise TargetError(f"Name a target, as in: check model.py. Or list `targets` under [{TABLE}].")
        seconds = timeout or project.timeout or TIMEOUT
        run = Run(project.hints_for(like or "", hints), seconds, models_only, marking=marking)
        outputs.prepare()
        targets = submissions(targets, like, feedback, csv, html) if marking else targets
        run = held_to(like, run) if like else run
    except TargetError as error:
        fail(str(error))
    reports: list[Data] = []
    for_a_tool = "json" if as_json else output_format
    runs = [(each, run if like else replace(run, hints=project.hints_for(each, hints))) for each in targets]
    for found in check_all(runs, jobs or min(cores(), MOST_JOBS)):
        found = [*map(project.without_idle_warnings, found)]
        if found and not for_a_tool:
            show(Text("\n" if reports else "") + terminal.reports(found, width(), verbose))
        reports += found
    if for_a_tool:
        present(reports, for_a_tool)
    elif len(rows(reports, marking)) > 1:
        show(Text("\n") + terminal.summary(reports, width(), marking))
    try:
        outputs.write(reports, marking)
    except TargetError as error:
        fail(str(error))
    raise typer.Exit(EXIT_CODES[worst(reports)] if reports else 0)

"""The `transformer-spec` command. Nothing here imports torch until a command needs it."""

import os
import sys
import traceback
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from .commands import check, gates, watch
from .commands.screen import fail, show, width


class Commands(TyperGroup):
    """Python would exit 1 after a failure of ours, and 1 means that the user's module deviates."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(2) from None
        except Exception as error:
            if isinstance(error, typer.Exit | typer.Abort) or hasattr(error, "format_message"):  # a wrong command line
                raise
            traceback.print_exc()
            fail("transformer-spec itself failed. This says nothing about your module.")


app = typer.Typer(cls=Commands, add_completion=False, no_args_is_help=True)
lookup = typer.Typer()
for commands in (check.app, watch.app, gates.app, lookup):
    app.add_typer(commands)


def _version(asked: bool) -> None:
    if asked:
        print(f"transformer-spec {version('transformer-spec')}")
        raise typer.Exit


@app.callback()
def main(_: Annotated[bool, Option("--version", callback=_version, help="Show the version and exit.")] = False) -> None:
    """Check any PyTorch Transformer against an executable specification."""


@lookup.command()
def explain(id: Annotated[str | None, Argument(metavar="ID", help="Without one, all are listed.")] = None) -> None:
    """Print what a clause demands, or what a cause means and how to fix it."""
    from .commands import explain

    try:
        show(explain.explain(id, width()) if id else explain.listing(width()))
    except LookupError as error:
        fail(str(error))

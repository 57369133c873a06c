"""The half of `transformer-spec watch` that runs the user's script."""

import ast
import linecache
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from ..judging.clauses import training_clauses
from ..reports.data import Data
from ..targets.errors import is_users
from ..targets.notebooks import as_python, cells
from .record import State
from .watch import Watch

training_clauses()  # now, before a user's file can shadow anything that they import


class Enough(BaseException):
    """Not an Exception, so that the script does not catch it and go on."""


class NoShell:
    """Stands for IPython, so that a notebook's `!pip` and `%magic` lines do nothing."""

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


def run(command: Sequence[str], steps: int, allow: list[str], earlier: list[Data]) -> Iterator[Data]:
    """`command` is what would follow `python`. `earlier` holds the states of the run that this one resumes."""

    def stop() -> None:
        raise Enough

    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # compiling would take longer than the steps, and hide the loss
    watch, trouble = Watch(steps, allow, stop), ""
    try:
        with watch.observer.installed():
            _execute(command)
    except Enough:
        pass
    except BaseException as error:
        if not (watch.observer.is_done or (isinstance(error, SystemExit) and not error.code)):
            traceback.print_exception(error.with_traceback(_from_the_script_on(error)))
            trouble = f"It ended with {traceback.format_exception_only(error)[-1].strip()[:300]}".rstrip(".")
    watch.record.before_resuming = [State(**each) for each in earlier]
    watch.conclude(command[command[0] == "-m"], trouble)
    yield {"report": watch.report.to_dict(), "states": [asdict(step.state) for step in watch.record.steps]}


def _execute(command: Sequence[str]) -> None:
    sys.argv = list(command[command[0] == "-m" :])
    sys.path.insert(0, os.getcwd() if command[0] == "-m" else str(Path(command[0]).resolve().parent))
    if command[0] == "-m":
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    elif command[0].lower().endswith(".ipynb"):
        _execute_notebook(Path(command[0]).resolve())
    else:
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")


def _execute_notebook(path: Path) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(get_ipython=NoShell, display=print)
    sources = cells(str(path))
    os.chdir(path.parent)
    for name, source in sources.items():
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    for name, source in sources.items():
        exec(compile(ast.parse(as_python(source), name), name, "exec"), vars(main))


def _from_the_script_on(error: BaseException) -> Any:
    link = error.__traceback__
    while link and not is_users(link.tb_frame.f_code.co_filename):
        link = link.tb_next
    return link

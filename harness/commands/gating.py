"""The half of `record`, `verify`, `compare` and `transfer` that runs beside the user's code."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..comparing.compare import compare as comparing
from ..comparing.gate import recording, verification
from ..comparing.result import Result, Unusable
from ..comparing.transfer import transferring
from ..reports.data import Data
from ..targets import pretrained
from ..targets.errors import describe
from ..targets.resolve import resolve, with_example
from . import weight_files

Targets = Sequence[tuple[str, Path | None]]  # each with the file of its weights, if it has one


def record(target: str, directory: str, hints: Data, overwrite: bool, staging: Path) -> Iterator[Data]:
    yield _outcome(
        [(target, None)], hints, lambda hints, module: recording(module, directory, overwrite, hints, staging)
    )


def verify(target: str, directory: str, hints: Data) -> Iterator[Data]:
    yield _outcome([(target, None)], hints, lambda hints, module: verification(module, directory, hints))


def compare(targets: Targets, hints: Data, loaded: bool) -> Iterator[Data]:
    yield _outcome(
        targets, hints, lambda hints, *both: comparing(*both, loaded=loaded, original_hints=hints, port_hints=hints)
    )


def transfer(targets: Targets, hints: Data, out: Path, staging: Path) -> Iterator[Data]:
    def job(hints: Data, original: Any, port: Any) -> Result:
        if result := transferring(original, port, hints, hints):
            result.rows.append(("Written", f"{weight_files.write(port, staging / out.name)} to {out}."))
            target, file = targets[0]
            if not (file or pretrained.names_one(target)):
                result.rows.append(("Warning", "With no --weights, the original keeps those that it is built with."))
        return result

    yield _outcome(targets, hints, job)


def _outcome(targets: Targets, hints: Data, job: Callable[..., Result]) -> Data:
    """A result as plain data, or an `error`."""
    modules, calls = [], []
    try:
        for seed, (target, file) in enumerate(targets):  # two seeds, or a port that loads nothing would seem to have
            torch.manual_seed(seed)
            with contextlib.chdir(Path.cwd()):  # importing the target may change the working directory
                built = resolve(target, hints)
            if file:
                weight_files.read(built.module, file)
            modules.append(built.module)
            calls += [("Built as", built.call)] if built.call else []
        result = job(with_example(hints), *modules)
    except Unusable as error:
        return {"error": str(error)}
    except BaseException as error:  # sys.exit() included
        return {"error": describe(error)}
    return replace(result, rows=result.rows + calls).to_dict()

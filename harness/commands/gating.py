"""The half of `transformer-spec record` and `verify` that runs beside the user's code."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..comparing.gate import recording, verification
from ..comparing.result import Result, Unusable
from ..reports.data import Data
from .build import build
from .errors import TargetError, describe
from .targets import classes, evaluate, load, split


def record(target: str, directory: str, hints: Data, overwrite: bool) -> Iterator[Data]:
    yield _outcome(target, directory, hints, partial(recording, overwrite=overwrite))


def verify(target: str, directory: str, hints: Data) -> Iterator[Data]:
    yield _outcome(target, directory, hints, verification)


def _outcome(target: str, directory: str, hints: Data, job: Callable[..., Result]) -> Data:
    """A result's fields, or an `error`."""
    start = Path.cwd()
    torch.manual_seed(0)
    try:
        built = build(_named(target), hints)
        # Importing the target may have changed the working directory.
        result = job(built.module, directory if Path.cwd() == start else start / directory, hints=hints)
    except Unusable as error:
        return {"error": str(error)}
    except BaseException as error:  # sys.exit() included
        return {"error": describe(error)}
    return asdict(result) | {"rows": result.rows + [("Built as", built.call)] * bool(built.call)}


def _named(target: str) -> Any:
    source, expression = split(target)
    module = load(source)
    if not expression and len(names := classes(module)) != 1:
        raise TargetError(f"Name one module, as in {source}:{names[-1] if names else 'EXPR'}.")
    return evaluate(module, expression or names[0])

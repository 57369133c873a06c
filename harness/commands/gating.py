"""The half of `transformer-spec record` and `verify` that runs beside the user's code."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from ..comparing.gate import recording, verification
from ..comparing.result import Result, Unusable
from ..reports.data import Data
from .errors import describe
from .resolve import resolve


def record(target: str, directory: str, hints: Data, overwrite: bool) -> Iterator[Data]:
    yield _outcome(target, directory, hints, partial(recording, overwrite=overwrite))


def verify(target: str, directory: str, hints: Data) -> Iterator[Data]:
    yield _outcome(target, directory, hints, verification)


def _outcome(target: str, directory: str, hints: Data, job: Callable[..., Result]) -> Data:
    """A result's fields, or an `error`."""
    start = Path.cwd()
    torch.manual_seed(0)
    try:
        built = resolve(target, hints)
        # Importing the target may have changed the working directory.
        result = job(built.module, directory if Path.cwd() == start else start / directory, hints=hints)
    except Unusable as error:
        return {"error": str(error)}
    except BaseException as error:  # sys.exit() included
        return {"error": describe(error)}
    return asdict(result) | {"rows": result.rows + [("Built as", built.call)] * bool(built.call)}

"""The half of `record`, `verify`, `compare` and `transfer` that runs beside the user's code."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..comparing.compare import compare as comparing
from ..comparing.deferred import defer, deferring
from ..comparing.gate import recording, verification
from ..comparing.pair import LIMIT
from ..comparing.result import Result, Unusable
from ..comparing.transfer import transferring
from ..reports.data import Data
from ..reports.wording import some
from ..runner import as_module, size_of
from ..targets import pretrained
from ..targets.build import Built
from ..targets.errors import describe
from ..targets.resolve import resolve, with_example
from . import weight_files
from .outputs import index_of

Targets = Sequence[tuple[str, Path | None]]  # each with the file of its weights, if it has one


def record(target: str, directory: str, hints: Data, overwrite: bool, staging: Path) -> Iterator[Data]:
    yield _outcome(
        [(target, None)], hints, lambda hints, module: recording(module, directory, overwrite, hints, staging)
    )


def verify(target: str, directory: str, hints: Data) -> Iterator[Data]:
    yield _outcome([(target, None)], hints, lambda hints, module: verification(module, directory, hints))


def compare(targets: Targets, hints: Data, loaded: bool, longest: int | None) -> Iterator[Data]:
    def job(hints: Data, original: Any, port: Any) -> Result:
        return comparing(original, port, loaded=loaded, longest=longest, original_hints=hints, port_hints=hints)

    yield _outcome(targets, hints, job)


def transfer(targets: Targets, hints: Data, out: Path, staging: Path) -> Iterator[Data]:
    def job(hints: Data, original: Any, port: Any) -> Result:
        writer = weight_files.Writer(staging / out.name)
        writer.require_room(as_module(port))
        empty = {name for name, each in as_module(port).named_parameters() if each.is_meta}
        if result := transferring(original, port, hints, hints, writer.shard):
            if lacking := sorted(empty - {name for each in result.mapping for name in each["to"]}):
                raise Unusable(
                    f"The original has no values for {some(lacking, 3)}, and the port is too large to make its own."
                )
            written = f"{writer.finish(port)} to {f'the shards of {index_of(out)}' if writer.shards else out}."
            result.rows.append(("Written", written))
            target, file = targets[0]
            if not (file or pretrained.names_one(target)):
                result.rows.append(("Warning", "With no --weights, the original keeps those that it is built with."))
        return result

    yield _outcome(targets, hints, job, fills_the_last=True)


def _outcome(targets: Targets, hints: Data, job: Callable[..., Result], fills_the_last: bool = False) -> Data:
    """A result as plain data, or an `error`."""
    modules, calls = [], []
    try:
        for seed, (target, file) in enumerate(targets):  # two seeds, or a port that loads nothing would seem to have
            torch.manual_seed(seed)
            built = _built(target, hints, needs_values=not (file or (fills_the_last and seed == len(targets) - 1)))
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


def _built(target: str, hints: Data, needs_values: bool) -> Built:
    """A module that is too large to hold leaves its values in their files, or is built without, if its code allows."""
    with contextlib.chdir(Path.cwd()):  # importing the target may change the working directory
        if pretrained.names_one(target):
            built = resolve(target, hints)
            if size_of(built.module) > LIMIT:
                weight_files.leave_in(built.module, pretrained.folder_of(target))
            return built
        if not needs_values:
            with contextlib.suppress(RuntimeError), deferring():
                if _may_stay_empty((built := resolve(target, hints)).module):
                    return built
        return resolve(target, hints)


def _may_stay_empty(module: Any) -> bool:
    empty = [each for each in module.parameters() if each.is_meta] if isinstance(module, nn.Module) else []
    for each in empty:
        defer(each)
    return not empty or (size_of(module) > LIMIT and not any(each.is_meta for each in module.buffers()))

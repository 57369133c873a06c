"""The half of `transformer-spec check` that runs beside the user's code."""

import traceback
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch
from torch import nn

from .. import runner
from ..reports.data import Data, failure
from .build import build
from .errors import TargetError, describe
from .targets import classes, evaluate, load, split


def check(target: str, hints: Data, skip: int) -> Iterator[Data]:
    """The names of the target's modules, then a report on each but the first `skip`.

    A report with a verdict names the `parts` in its module. One that is merely unreadable alone is marked `helper`.
    """
    runner.clauses()  # now, before a user's file can shadow anything that they import
    torch.manual_seed(0)
    try:
        source, expression = split(target)
        module = load(source)
        expressions = [expression] if expression else classes(module)
        if not expressions:
            raise TargetError(f"It defines no nn.Module class. Name what to check, as in {source}:EXPR.")
    except BaseException as error:  # sys.exit() included
        yield failure(target, describe(error))
        return
    yield {"targets": [f"{source}:{each}" for each in expressions]}
    for each in expressions[skip:]:
        yield _report(module, each, hints)


def _report(module: ModuleType, expression: str, hints: Data) -> Data:
    try:
        built = build(evaluate(module, expression), hints)
    except BaseException as error:
        return failure(expression, describe(error)) | {"helper": isinstance(error, TargetError)}
    try:
        with warnings.catch_warnings(action="ignore"):  # the report has them
            report = runner.check(built.module, **hints)
    except (TypeError, ValueError) as error:  # a hint that does not fit this module
        return failure(expression, str(error))
    except BaseException as error:
        traceback.print_exc()
        return failure(expression, f"The check stopped with {describe(error)}")
    if built.warning and report.verdict == "unchecked":
        report.warnings.append(built.warning)
    inside = list(built.module.modules())[1:] if isinstance(built.module, nn.Module) else []
    parts = [name for name, value in vars(module).items() if any(type(each) is value for each in inside)]
    extra: Data = {"helper": True} if report.verdict == "unchecked" else {"parts": parts}
    return report.to_dict(pictures=True) | {"built_as": built.call} | extra

"""From the text of a target to its one module, at the size at which it was written."""

from collections.abc import Mapping
from typing import Any

from . import pretrained
from .build import Built, build
from .errors import TargetError
from .target import classes, evaluate, load, split


def resolve(target: str, hints: Mapping[str, Any], most: int | None = None) -> Built:
    """It runs the target's code and changes `sys.path`, so it belongs in a worker."""
    if pretrained.names_one(target):
        return Built(pretrained.load(target, most))
    source, expression = split(target)
    module = load(source)
    if not expression and len(names := classes(module)) != 1:
        raise TargetError(f"Name one module, as in {source}:{names[-1] if names else 'EXPR'}.")
    return build(evaluate(module, expression or names[0]), hints)


def with_example(hints: Mapping[str, Any]) -> dict[str, Any]:
    """`--example file.py:EXPR` as `(args, kwargs)`. EXPR is that pair, a tuple, a dict, a tensor, or gives one."""
    if not isinstance(text := hints.get("example"), str):
        return dict(hints)
    source, expression = split(text)
    if not expression:
        raise TargetError(f"--example takes file.py:EXPR, not {text}.")
    value = evaluate(load(source), expression)
    match value() if callable(value) else value:
        case (tuple() | list() as args, Mapping() as kwargs):
            example = tuple(args), dict(kwargs)
        case tuple() | list() as args:
            example = tuple(args), {}
        case Mapping() as kwargs:
            example = (), dict(kwargs)
        case other:
            example = (other,), {}
    return {**hints, "example": example}

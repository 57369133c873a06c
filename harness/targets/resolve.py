"""From the text of a target to its one module, at the size at which it was written."""

from collections.abc import Mapping
from typing import Any

from . import pretrained
from .build import Built, build
from .errors import TargetError
from .target import classes, evaluate, load, split


def resolve(target: str, hints: Mapping[str, Any]) -> Built:
    """It runs the target's code and changes `sys.path`, so it belongs in a worker."""
    if pretrained.names_one(target):
        return Built(pretrained.load(target))
    source, expression = split(target)
    module = load(source)
    if not expression and len(names := classes(module)) != 1:
        raise TargetError(f"Name one module, as in {source}:{names[-1] if names else 'EXPR'}.")
    return build(evaluate(module, expression or names[0]), hints)

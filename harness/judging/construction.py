"""A constructor that raises whatever its arguments are."""

import traceback
from collections.abc import Collection

from torch import nn

from ..core.causes import Cause, Finding, Place

UNBUILDABLE = Cause(
    "build.raises",
    "It cannot be built: {its constructor has a mistake that no arguments avoid}.",
    "A constructor should run, and call super().__init__() before it sets a layer or a parameter.",
    "Mend the line that raises.",
)


def own_mistake(error: BaseException, may_be_set: Collection[str]) -> list[Finding]:
    """A forgotten `super().__init__()`, or a name that is nowhere. A notebook may get its names from elsewhere."""
    *outer, (frame, line) = traceback.walk_tb(error.__traceback__)
    if frame.f_code is nn.Module.__setattr__.__code__ and "training" not in vars(frame.f_locals["self"]):
        frame, line = outer[-1]
    elif type(error) is not NameError or error.name in may_be_set or not frame.f_code.co_filename.endswith(".py"):
        return []
    return [UNBUILDABLE.seen(f"{type(error).__name__}: {error}", "", [Place("", frame.f_code.co_filename, line)])]

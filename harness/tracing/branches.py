"""Note which lines of a module's own code run, so that a report can list the branches that it says nothing about."""

import ast
import contextlib
import linecache
import sys
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any


@dataclass(frozen=True)
class Branch:
    file: str
    first: int
    last: int
    condition: str
    is_else: bool


@dataclass
class Lines:
    """A trace function."""

    ran: dict[str, set[int]] = field(default_factory=dict)  # by file

    def __call__(self, frame: FrameType, event: str, argument: Any) -> Any:
        return self._reached if frame.f_code.co_filename in self.ran else None

    def _reached(self, frame: FrameType, event: str, argument: Any) -> Any:
        self.ran[frame.f_code.co_filename].add(frame.f_lineno)
        return self._reached

    def never_ran(self) -> Iterator[Branch]:
        """Those whose condition was tested. One that only raises computes nothing."""
        for file, ran in self.ran.items():
            for choice in _choices(file) if ran else ():
                for body in choice.body, choice.orelse:
                    if body and _ran(choice.test, ran) and not any(_ran(each, ran) or _raises(each) for each in body):
                        span = body[0].lineno, body[-1].end_lineno or body[-1].lineno
                        yield Branch(file, *span, ast.unparse(choice.test), body is choice.orelse)


NOTED: ContextVar[Lines | None] = ContextVar("noted", default=None)


@contextlib.contextmanager
def noting(files: Iterable[str]) -> Iterator[Lines]:
    token = NOTED.set(lines := Lines({file: set() for file in files}))
    try:
        yield lines
    finally:
        NOTED.reset(token)


@contextlib.contextmanager
def followed() -> Iterator[None]:
    """Around one call of the user's code. A debugger or a coverage tool keeps Python's one trace function."""
    if (lines := NOTED.get()) is None or sys.gettrace() is not None:
        yield
        return
    sys.settrace(lines)
    try:
        yield
    finally:
        sys.settrace(None)


def unfollowed(function: Callable[[Any], Any], argument: Any) -> Any:
    """Our own code, in the middle of the user's. Python runs it three times as slowly while lines are followed."""
    following = sys.gettrace()
    if not isinstance(following, Lines):
        return function(argument)
    sys.settrace(None)
    try:
        return function(argument)
    finally:
        sys.settrace(following)


def _choices(file: str) -> list[ast.If]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # a notebook's cell may hold magics
        return []
    return sorted((node for node in ast.walk(tree) if isinstance(node, ast.If)), key=lambda node: node.lineno)


def _ran(node: ast.stmt | ast.expr, ran: set[int]) -> bool:
    return not ran.isdisjoint(range(node.lineno, (node.end_lineno or node.lineno) + 1))


def _raises(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Raise | ast.Assert | ast.Pass)

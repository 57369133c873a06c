"""A plan is a call with every value chosen, and the globals that change with it. It can be built, and shown."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..errors import TargetError
from ..loading.guard import guarded, run_users_code
from ..loading.program import Program
from ..loading.project import Project
from .calls import Call, calls_in, changed, made, opened, same, settings, shown
from .code import Code, reach
from .filling import Filling, fillings
from .scale import Scale, Widths, scale
from .uses import meanings_by_use

MOST_FILLINGS = 60


@dataclass(frozen=True)
class Plan:
    filling: Filling
    code: Code
    hints: Mapping[str, Any]
    widths: Widths
    path: str = ""  # of the submodule that is meant, if it is not the whole

    def as_written(self) -> "Plan":
        return replace(self, widths=Widths.AS_WRITTEN)


@dataclass(frozen=True)
class Made:
    plan: Plan
    module: nn.Module
    text: str  # the call, for the report
    globals: list[tuple[Program, str, Any]]
    scale: Scale

    def running(self) -> contextlib.AbstractContextManager[None]:
        return _replaced(self.globals)

    def keeps_an_old_size(self) -> bool:
        """Whether a size that was shrunk lives on in the code or the module, as in `scores / 8`."""
        inside = list(self.module.modules())
        numbers = {value for each in inside for value in vars(each).values() if type(value) in (int, float)}
        moved = {name for _, name, _ in self.globals}
        left = [value for _, name, value in self.plan.code.globals() if name not in moved]
        numbers |= {value for value in left if type(value) in (int, float)} | self.plan.code.literals()
        return bool(numbers & self.scale.replaced() - set(self.scale.sizes.values()))


def plans(
    project: Project, call: Call, classes: Mapping[str, type], hints: Mapping[str, Any], widths: Widths
) -> Iterator[Plan]:
    by_use = meanings_by_use(_code(project, call))
    for filling in itertools.islice(fillings(project, call, classes, by_use), MOST_FILLINGS):
        yield Plan(filling, _code(project, filling.call), hints, widths)


def _code(project: Project, call: Call) -> Code:
    return reach(project, *(each.function for each in calls_in(call)))


def make(plan: Plan) -> Made:
    """An error has the call as a note."""
    # Each global stands in a call of its own, so that it is read and changed like an argument.
    read = {(program, name): opened(value) for program, name, value in plan.code.globals()}
    held = {key: Call("", make, {key[1]: value}) for key, value in read.items() if not _is_a_catalogue(value)}
    written = [pair for call in (plan.filling.call, *held.values()) for pair in settings(call)]
    chosen = scale(written, meanings_by_use(plan.code), plan.widths, plan.hints)
    call = changed(plan.filling.call, chosen)
    pairs = {key: (old.named[key[1]], changed(old, chosen).named[key[1]]) for key, old in held.items()}
    moved = {key: new for key, (old, new) in pairs.items() if old is not ... and not same(old, new)}
    text = _text(call, {name: new for (_, name), new in moved.items()}, plan)
    try:
        with guarded():
            changes = [(program, name, made(new)) for (program, name), new in moved.items()]
            with _replaced(changes):
                torch.manual_seed(0)
                module = run_users_code(made, call)
        if not isinstance(module, nn.Module):
            raise TargetError(f"It returned a value of type {type(module).__name__}, not an nn.Module.")
        return Made(plan, module.get_submodule(plan.path), text, changes, chosen)
    except BaseException as error:
        error.add_note(f"It was built as {text}. To use other arguments, write the call out.")
        raise


def _is_a_catalogue(value: Any) -> bool:
    """A table of named configurations, none of which is the one in use."""
    return isinstance(value, Call) and all(isinstance(each, Call) for each in (value.named | value.defaults).values())


def _text(call: Call, moved: dict[str, Any], plan: Plan) -> str:
    stood_in = {name: value for program, name, value in plan.code.globals() if name in program.stand_ins}
    others = ", ".join(f"{name} = {shown(value)}" for name, value in (stood_in | moved).items())
    return f"{call!r}{plan.path and '.'}{plan.path}{others and ', with '}{others}"


@contextlib.contextmanager
def _replaced(changes: list[tuple[Program, str, Any]]) -> Iterator[None]:
    before = [(program, name, program.namespace[name]) for program, name, _ in changes]
    for program, name, value in changes:
        program.namespace[name] = value
    try:
        yield
    finally:
        for program, name, value in before:
            program.namespace[name] = value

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
from ..meanings import meaning
from .calls import Call, calls_in, changed, made, opened, same, settings, shown
from .code import Code, reach
from .filling import Filling, fillings
from .scale import Scale, Widths, scale
from .uses import meanings_by_use

MOST_FILLINGS = 60
WIDTHS = "width", "hidden", "edge", "heads", "head width", "inner"


@dataclass(frozen=True)
class Plan:
    filling: Filling
    code: Code
    hints: Mapping[str, Any]
    widths: Widths
    path: str = ""  # of the submodule that is meant, if it is not the whole
    deep: bool = False  # with all its layers
    long: bool = False  # with its own lengths

    def as_written(self) -> "Plan":
        return replace(self, widths=Widths.AS_WRITTEN)


@dataclass(frozen=True)
class Made:
    plan: Plan
    module: nn.Module
    call: Call
    text: str  # the call, for the report
    globals: list[tuple[Program, str, Any]]
    scale: Scale

    def running(self) -> contextlib.AbstractContextManager[None]:
        return _replaced(self.globals)

    def keeps_an_old_size(self) -> bool:
        """Whether a size that was shrunk lives on in the code or the module, as in `scores / 8`."""
        shapes = {size for each in self.module.state_dict().values() for size in _shape(each)}
        given = [*settings(self.call), *((name, value) for _, name, value in self.plan.code.globals())]
        others = {value for name, value in given if type(value) is int and meaning(name) not in (None, *WIDTHS)}
        numbers = (self._numbers() | shapes) - others | self.plan.code.literals()  # 8 experts are no root of 64
        return bool(numbers & self.scale.replaced() - set(self.scale.sizes.values()))

    def has_unknown_sizes(self) -> bool:
        """Whether a setting that was left as it is may have had to shrink with the others."""
        values = [value for name, value in settings(self.call) if name not in self.scale.meanings]
        inside = [each for value in values for each in (value if isinstance(value, list | tuple) else [value])]
        return any(isinstance(each, nn.Module | torch.Tensor) or (type(each) is int and each > 8) for each in inside)

    def _numbers(self) -> set[float]:
        """Its attributes, and the globals that were left as they are."""
        moved = {name for _, name, _ in self.globals}
        named = [(name, value) for _, name, value in self.plan.code.globals() if name not in moved]
        named += [pair for each in self.module.modules() for pair in vars(each).items()]
        return {value for name, value in named if type(value) in (int, float)}


def _shape(value: object) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else ()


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
    held = _globals(plan.code)
    written = [pair for call in (plan.filling.call, *held.values()) for pair in settings(call)]
    chosen = scale(written, meanings_by_use(plan.code), plan.widths, plan.hints, plan.deep, plan.long)
    call = changed(plan.filling.call, chosen)
    moved = {}
    for (program, name), holder in held.items():
        old, new = opened(program.namespace[name]), changed(holder, chosen).named[name]
        if not same(old, new) and (old is not ... or name in chosen.meanings):
            moved[program, name] = new
    text = _text(call, {name: new for (_, name), new in moved.items()}, plan)
    try:
        with guarded():
            changes = [(program, name, made(new)) for (program, name), new in moved.items()]
            with _replaced(changes):
                torch.manual_seed(0)
                module = run_users_code(made, call)
        if not isinstance(module, nn.Module):
            raise TargetError(f"It returned a value of type {type(module).__name__}, not an nn.Module.")
        return Made(plan, module.get_submodule(plan.path), call, text, changes, chosen)
    except BaseException as error:
        error.add_note(f"It was built as {text}. To use other arguments, write the call out.")
        raise


def _globals(code: Code) -> dict[tuple[Program, str], Call]:
    """Each stands in a call of its own, so that it is read and changed like an argument."""
    read = {(program, name): opened(value) for program, name, value in code.globals() if name in program.namespace}
    for program, name in read:
        # A later cell may reuse `d_model` for an experiment, and leave the other sizes as they were.
        if meaning(name) in WIDTHS and len(program.binders.get(name, [])) > 1:
            read[program, name] = opened(program.before(code.definitions[0].statement).value(name))
    return {key: Call("", make, {key[1]: value}) for key, value in read.items() if not _is_a_catalogue(value)}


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

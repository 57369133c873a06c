"""Check what some files define, from the whole model inwards. What was judged inside another is not judged again."""

import dis
import inspect
import itertools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import nn

from ...reports.data import ACCEPTED, Data, failure, faults
from ..loading.program import Missing, Program
from ..loading.project import Project
from .calls import Call, call_of, is_module_class, parameters
from .candidates import Candidate, Form, own_calls
from .code import Code, definition
from .filling import with_ids
from .plans import Made, Plan, plans
from .scale import Widths
from .trials import Trial, Unbuilt, builds, checked, judge

MASK = re.compile("mask|valid|lengths", re.IGNORECASE)


@dataclass(frozen=True)
class Ready:
    """A candidate whose first build has been tried."""

    candidate: Candidate
    first: Made | Unbuilt | None  # None if it needs no building
    rest: Iterator[Made | Unbuilt]

    @property
    def code(self) -> Code:
        return (
            self.first.plan.code if isinstance(self.first, Made) and not self.first.plan.path else self.candidate.code
        )

    @property
    def is_a_script(self) -> bool:
        """A function that trains or downloads the model that it returns is no factory."""
        return self.candidate.form is Form.FACTORY and isinstance(self.first, Unbuilt) and self.first.strayed

    def rank(self) -> tuple[object, ...]:
        """The whole model comes first: it attends, and has the most kinds of part."""
        kinds = {type(each) for each in self.first.module.modules()} if isinstance(self.first, Made) else self.code.keys
        return self.candidate.is_optional(self.code), not self.code.attends, -len(kinds), self.candidate.form.value


@dataclass(frozen=True)
class Survey:
    project: Project
    programs: list[Program]
    scripts: list[Program]  # other files, which may show how things are built
    candidates: list[Candidate]
    hints: Data
    each_alone: bool = False  # and all at the same sizes, to be compared with a solution
    trials: dict[Candidate, Trial] = field(default_factory=dict)

    def run(self) -> Iterator[Data]:
        """A report on each candidate. Before any of its code is run, `{"doing": target}`."""
        waiting = list(self.candidates)
        while waiting:
            open_ = [each for each in waiting if self._needs_a_check(each)]
            outer = [each for each in waiting if not any(_holds(other, each) for other in open_)] or waiting
            waiting = [each for each in waiting if each not in outer]
            ready = []
            for each in outer:
                yield {"doing": each.target}
                ready.append(self._ready(each))
            for first in sorted((each for each in ready if not each.is_a_script), key=Ready.rank):
                candidate = first.candidate
                yield {"doing": candidate.target}
                yield self._report(first) | {"target": candidate.target, "optional": candidate.is_optional(first.code)}

    def _ready(self, candidate: Candidate) -> Ready:
        is_built = candidate.form is not Form.FUNCTION and not isinstance(candidate.value, Missing)
        rest = builds(self._plans(candidate) if is_built and self._needs_a_check(candidate) else ())
        return Ready(candidate, next(rest, None), rest)

    def _report(self, ready: Ready) -> Data:
        candidate, owner = ready.candidate, self._owner(ready.candidate)
        if owner and not self._needs_a_check(candidate):
            return failure(candidate.name, None) | {"part_of": owner.name}
        trial = self._trial(ready)
        standard = trial.made is None or trial.made.plan.widths is Widths.STANDARD
        if not owner:
            holder = self._holder_that_says_the_same(candidate, trial)
            self.trials[candidate] = trial
            return trial.report | {"standard": standard, "part_of": holder and holder.name}
        own, known = ({finding["id"] for finding in faults(each.report)} for each in (trial, self.trials[owner]))
        return trial.report | {"standard": standard, "part_of": owner.name if own <= known else None}

    def _trial(self, ready: Ready) -> Trial:
        name, value = ready.candidate.name, ready.candidate.value
        if isinstance(value, Missing):
            return Trial(failure(name, value._reason))
        if ready.first is None:
            return Trial(checked(self.project, name, value, self.hints))
        return judge(self.project, name, itertools.chain([ready.first], ready.rest), self.hints)

    def _needs_a_check(self, candidate: Candidate) -> bool:
        """An attention is also checked alone if it takes a mask, since the model around it may never pass one."""
        if self.each_alone or not self._owner(candidate):
            return True
        innermost = not any(_holds(candidate, other) and other.code.attends for other in self._classes())
        takes = parameters(candidate.value.forward) if candidate.form is Form.CLASS else {}
        return innermost and candidate.code.attends and any(map(MASK.search, takes))

    def _owner(self, candidate: Candidate) -> Candidate | None:
        """The first that got a verdict with this one inside it."""
        for other, trial in self.trials.items():
            if trial.report["verdict"] in ACCEPTED and _are_sizes_of_one_model(other, candidate):
                return other
            if trial.made and self._path(trial.made, candidate) == "" and other.form is Form.FACTORY:
                return other  # whatever its verdict, it would only be repeated
            inside = self._path(trial.made, candidate) is not None if trial.made else False
            uses = candidate.form is Form.FUNCTION and _holds(other, candidate)
            was_run = trial.made or other.form is Form.FUNCTION
            if trial.report["verdict"] != "unchecked" and was_run and (inside or uses):
                return other
        return None

    def _holder_that_says_the_same(self, candidate: Candidate, trial: Trial) -> Candidate | None:
        """An unchecked part adds nothing to its unchecked model, nor does the error that kept both from being built."""
        for other, earlier in self.trials.items():
            inside = earlier.made and self._path(earlier.made, candidate) is not None
            causes = [(each["id"], each["places"]) for each in faults(trial.report)]
            same = causes == [(each["id"], each["places"]) for each in faults(earlier.report)]
            if (inside or _holds(other, candidate)) and same and trial.report["verdict"] == earlier.report["verdict"]:
                return None if trial.report["verdict"] in ACCEPTED else other
        return None

    def _path(self, made: Made, candidate: Candidate) -> str | None:
        """Where the module has an instance of the class, or of a subclass that runs its `forward`."""
        for path, module in made.module.named_modules() if candidate.form is Form.CLASS else ():
            kinds = [kind for kind in type(module).__mro__ if is_module_class(kind)]
            running = [kind for kind in kinds if kind.forward in (type(module).forward, nn.Module.forward)]  # type: ignore[attr-defined]
            if candidate.key in [each.key for kind in running if (each := definition(self.project, kind))]:
                return str(path)
        return None

    def _plans(self, candidate: Candidate) -> Iterator[Plan]:
        if candidate.form is Form.SCRIPT:
            yield from self._filled(candidate.value)
            return
        by_name = call_of(candidate.name, candidate.value)
        if self.each_alone:  # each file's own trial run has other arguments
            yield from self._without_guesses(by_name)
        for trial in list(self.trials.values()):
            if trial.made and (path := self._path(trial.made, candidate)):
                yield replace(trial.made.plan, path=".".join(filter(None, [trial.made.plan.path, path])))
                break
        yield from self._as_in(self.programs, candidate)
        yield from self._without_guesses(by_name)
        yield from self._as_in(self.scripts, candidate)
        yield from self._filled(by_name)
        yield from self._filled(with_ids(by_name))

    def _as_in(self, programs: list[Program], candidate: Candidate) -> Iterator[Plan]:
        factories = frozenset(each.name for each in self.candidates if each.form in (Form.FACTORY, Form.CLASS))
        for call in itertools.islice(own_calls(self.project, candidate, programs, factories), 3):
            yield from self._filled(call)

    def _without_guesses(self, call: Call) -> Iterator[Plan]:
        return itertools.takewhile(lambda plan: not plan.filling.guessed, self._filled(call))

    def _filled(self, call: Call) -> Iterator[Plan]:
        classes = {each.name: each.value for each in self._classes()}
        return plans(self.project, call, classes, self.hints, Widths.STANDARD if self.each_alone else Widths.SMALL)

    def _classes(self) -> list[Candidate]:
        return [each for each in self.candidates if is_module_class(each.value)]


def _holds(outer: Candidate, inner: Candidate) -> bool:
    """Whether its code names the other, and not the other way round."""
    return inner.key in outer.code.keys and outer.key not in inner.code.keys


def _are_sizes_of_one_model(one: Candidate, other: Candidate) -> bool:
    """Two factories whose code differs in nothing but its whole numbers."""
    if not all(each.form is Form.FACTORY and inspect.isfunction(each.value) for each in (one, other)):
        return False
    codes = one.value.__code__, other.value.__code__
    first, second = ([each for each in code.co_consts if type(each) is not int] for code in codes)
    operations = ([each.opname for each in dis.get_instructions(code)] for code in codes)
    return bool(first == second and codes[0].co_names == codes[1].co_names and operator.eq(*operations))

"""Run only those statements of a file that some name needs, in the file's order."""

import ast
import builtins
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, NoReturn

from ...reports.wording import location
from ..errors import TargetError, describe
from ..meanings import USUAL, stand_in
from .guard import Refused, guarded, run_users_code
from .statements import STAR, Statement

SECONDS = 10  # of CPU time for one statement


class Unavailable(TargetError):
    """Code has used a name whose statement did not run."""


@dataclass(eq=False)
class Missing:
    """The value of a name whose statement did not run. It is harmless until it is used."""

    _reason: str
    _uses: list[str]  # shared by the project, so that a failure that follows is not blamed on the code

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        self._uses.append(self._reason)
        raise Unavailable(self._reason)

    def __getattr__(self, name: str) -> object:
        """A size can be had without the data, as in `tokenizer.vocab_size` and `len(vocabulary)`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse() if (value := stand_in(name)) is None else value

    def __len__(self) -> int:
        return int(USUAL["vocabulary"])


for _name in (
    *("call", "getitem", "iter", "bool", "index", "float", "neg", "lt", "gt", "le", "ge", "mro_entries"),
    *(side + name for side in ("", "r") for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul")),
):
    setattr(Missing, f"__{_name}__", Missing._refuse)


@dataclass(eq=False)
class Program:
    statements: list[Statement]
    namespace: dict[str, Any]
    uses_of_missing: list[str]
    outer: "Program | None" = None  # has the names that no statement here binds
    asked: set[str] = field(default_factory=set)
    done: set[Statement] = field(default_factory=set)
    stand_ins: dict[str, object] = field(default_factory=dict)  # for sizes that could not be computed

    @cached_property
    def binders(self) -> dict[str, list[Statement]]:
        """The script under `if __name__ == "__main__":` gives only the names that nothing else gives."""
        found: dict[bool, dict[str, list[Statement]]] = {True: {}, False: {}}
        for statement in self.statements:
            for name in statement.binds | self._changed_from_afar(statement):
                if not (statement.in_main and hasattr(builtins, name)):
                    found[statement.in_main].setdefault(name, []).append(statement)
        return found[True] | found[False]

    def _changed_from_afar(self, statement: Statement) -> frozenset[str]:
        """The globals that a line such as `enable_flash()` changes through a function of the file."""
        match statement.node:
            case ast.Expr(ast.Call(ast.Name(called))):
                functions = [each for each in self.statements if each.defines and called in each.assigns]
                return functions[-1].changes_when_called if functions else frozenset()
        return frozenset()

    def value(self, name: str, default: Any = None) -> Any:
        self.provide([name])
        return self.namespace.get(name, default)

    def before(self, statement: Statement) -> "Program":
        """The script as it stood when that statement ran."""
        earlier = takewhile(lambda each: each is not statement, self.statements)
        script = [each for each in earlier if not (each.defines or each.imports)]
        return Program(script, {}, self.uses_of_missing, outer=self)

    def attribute(self, name: str) -> Any:
        """Serves as the module's `__getattr__`."""
        if name.startswith("__") or (value := self.value(name, self)) is self:
            raise AttributeError(f"module {self.namespace['__name__']!r} has no attribute {name!r}")
        return value

    def evaluate(self, expression: ast.expr, file: str) -> Any:
        self.provide(node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
        with guarded(SECONDS):
            return run_users_code(eval, compile(ast.Expression(expression), file, "eval"), self.namespace)

    def provide(self, names: Iterable[str]) -> None:
        needed, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) in self.asked:
                continue
            self.asked.add(name)
            binders = self.binders.get(name, [])
            if not any(name in each.assigns and not each.in_main for each in binders):
                self._borrow(name)
            for statement in binders:
                needed.add(statement)
                waiting += [*statement.reads, *_annotated(statement)]
        for statement in self.statements:
            if statement in needed and statement not in self.done:
                self.done.add(statement)
                self._run(statement)

    def take_on_defaults(self) -> None:
        """Run what changes how every later module is built, or where its imports are found."""
        self.provide(self.binders.keys() & {"sys"})
        for statement in self.statements:
            match statement.node:
                case ast.Expr(ast.Call(ast.Attribute(_, "set_default_dtype"))):
                    self.provide(statement.reads)
                    self._run(statement)

    def _borrow(self, name: str) -> None:
        """From the scope around this one, or from the last `import *` that has it."""
        if self.outer:
            if (value := self.outer.value(name, self)) is not self:
                self.namespace[name] = value
        elif not hasattr(builtins, name):
            for star in reversed(self.binders.get(STAR, [])):
                self._import_one(star, name)

    def _import_one(self, star: Statement, name: str) -> None:
        node = star.node
        if name in self.namespace and not isinstance(self.namespace[name], Missing):
            return
        if isinstance(node, ast.ImportFrom):
            try:
                module = __import__(node.module or "", self.namespace, None, [name], node.level)
            except Exception as error:
                self._go_without([] if name in self.binders else [name], star, error)
            else:
                self.namespace |= {name: getattr(module, name)} if hasattr(module, name) else {}

    def _run(self, statement: Statement) -> None:
        try:
            with guarded(0 if statement.imports else SECONDS):
                run_users_code(exec, statement.compiled(), self.namespace)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # As in a notebook, a name keeps the value that it had. A class does not, or a draft would be judged.
            lost = statement.assigns if statement.defines else statement.assigns - self.namespace.keys()
            self._go_without(lost, statement, error)

    def _go_without(self, names: Iterable[str], statement: Statement, error: BaseException) -> None:
        reason = explained(error)
        if "\nAt " not in reason:
            reason += f"\nAt {location(statement.file, statement.node.lineno)}"
        for name in names:
            if not statement.defines and (value := stand_in(name)) is not None:
                self.namespace[name] = self.stand_ins[name] = value
            else:
                self.namespace[name] = Missing(reason, self.uses_of_missing)


def explained(error: BaseException) -> str:
    said = describe(error)
    return said.removeprefix(f"{type(error).__name__}: ") if isinstance(error, Refused) else said


def _annotated(statement: Statement) -> list[str]:
    """A dataclass looks up `ClassVar` and its like, though annotations are not evaluated."""
    if not isinstance(statement.node, ast.ClassDef):
        return []
    annotations = [each.annotation for each in statement.node.body if isinstance(each, ast.AnnAssign)]
    return [node.id for each in annotations for node in ast.walk(each) if isinstance(node, ast.Name)]

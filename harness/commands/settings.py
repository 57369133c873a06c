"""`[tool.transformer-spec]`, from the nearest pyproject.toml that has it."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.clause import KINDS
from ..reports.data import Data
from ..targets.errors import TargetError

TABLE = "tool.transformer-spec"
Rule = tuple[str, Callable[[Any], bool]]
TEXTS: Rule = "a list of strings", lambda value: type(value) is list and all(type(each) is str for each in value)
COUNT: Rule = "a whole number from 1 to 1,000,000", lambda value: type(value) is int and 1 <= value <= 10**6
KEYS: dict[str, Rule] = {
    "targets": TEXTS,
    "allow": TEXTS,
    "timeout": COUNT,
    "hints": ("a table", lambda value: type(value) is dict),
}
HINTS: dict[str, Rule] = {
    "kind": (f"one of {', '.join(KINDS)}", lambda value: type(value) is str and value in KINDS),
    "heads": COUNT,
    "pad-id": ("a whole number of at least 0", lambda value: type(value) is int and value >= 0),
    "example": ("a string such as 'inputs.py:batch'", lambda value: type(value) is str),
    "allow": TEXTS,
}


@dataclass(frozen=True)
class Settings:
    """Its paths start from the current folder."""

    targets: list[str] = field(default_factory=list)
    allow: list[str] = field(default_factory=list)
    timeout: int | None = None
    hints: dict[str, Data] = field(default_factory=dict)  # by target

    def hints_for(self, target: str, flags: Data) -> Data:
        """A flag goes before the file, and what either allows is allowed."""
        own = self.hints.get(_from(Path(), target), {})
        allow = dict.fromkeys([*self.allow, *own.get("allow", ()), *flags.get("allow", ())])
        return flags | own | {name: value for name, value in flags.items() if value is not None} | {"allow": (*allow,)}

    def without_idle_warnings(self, report: Data) -> Data:
        """What the whole project allows need not be found in each of its modules."""
        idle = {f"allow={id!r} matches no finding" for id in self.allow}
        return report | {"warnings": [each for each in report["warnings"] if each not in idle]}


def settings() -> Settings:
    """Raises TargetError for a file that cannot be read, and for a key that is unknown or of the wrong kind."""
    for file in (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents)):
        try:
            tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}) if file.is_file() else {}
        except (OSError, ValueError) as error:
            raise TargetError(f"{file} cannot be read: {error}") from error
        if isinstance(tools, dict) and "transformer-spec" in tools:
            return _read(file, tools["transformer-spec"])
    return Settings()


def _read(file: Path, table: Any) -> Settings:
    _validate(f"{file}: [{TABLE}]", table, KEYS)
    hints = {}
    for target, own in table.get("hints", {}).items():
        _validate(f'{file}: [{TABLE}.hints."{target}"]', own, HINTS)
        own |= {"example": _from(file.parent, own["example"])} if "example" in own else {}
        hints[_from(file.parent, target)] = {name.replace("-", "_"): value for name, value in own.items()}
    targets = [_from(file.parent, each) for each in table.get("targets", ())]
    return Settings(targets, table.get("allow", []), table.get("timeout"), hints)


def _validate(where: str, table: Any, rules: Mapping[str, Rule]) -> None:
    if not isinstance(table, dict):
        raise TargetError(f"{where} is {table!r}, expected a table.")
    for key, value in table.items():
        if key not in rules:
            raise TargetError(f"{where} has the unknown key {key!r}. Its keys are {', '.join(rules)}.")
        expected, holds = rules[key]
        if not holds(value):
            raise TargetError(f"{where}: {key} is {value!r}, expected {expected}.")


def _from(folder: Path, target: str) -> str:
    """A target that begins with a path, as seen from the current folder."""
    source, *rest = re.split(r"(?<=\.py)(?=:)|(?<=\.ipynb)(?=:)", target, maxsplit=1)
    is_a_path = source.endswith((".py", ".ipynb")) or os.path.exists(folder / source)
    return "".join([os.path.relpath(folder / source), *rest]) if is_a_path else target

"""What `record`, `verify`, `compare` and `transfer` have to say. Nothing here imports torch."""

import warnings
from dataclasses import asdict, dataclass, field

from rich.text import Text

from ..reports.data import Data
from ..reports.terminal import WIDTH, hanging
from ..reports.wording import location, some, visible

Row = tuple[str, str]  # a label and a sentence
CHANGED, CAUSE, CONVENTION, BY_NAME, NOT_CHECKED = "Changed", "Cause", "Convention", "By name", "Not checked"
SAME, DIFFERS, UNCHECKED = "same", "differs", "unchecked"
EXIT_CODES = {SAME: 0, DIFFERS: 1, UNCHECKED: 2}
COLOURS = {SAME: "bold green", DIFFERS: "bold red", UNCHECKED: "bold yellow"}
VERSION = 1


class Unusable(ValueError):
    """A baseline or a module that cannot be used, so that nothing was compared. The message is complete."""


class NoCall(Unusable):
    """No call of our own runs on the module. The user's example still may."""


@dataclass(frozen=True)
class Difference:
    topic: str  # such as "eps" or "transposed", or the id of a cause
    summary: str
    stages: list[str] = field(default_factory=list)  # by role
    names: list[str] = field(default_factory=list)  # of the submodules or parameters
    file: str | None = None
    line: int | None = None

    def row(self, label: str = CAUSE) -> Row:
        where = [f"At {location(self.file, self.line)}"] if self.file else []
        where += [f"{'in' if where else 'In'} {some(self.names, 4)}"] if self.names else []
        return label, "\n".join([self.summary, ", ".join(where)]).strip()


@dataclass(frozen=True, repr=False)
class Result:
    title: str
    rows: list[Row]
    verdict: str = SAME
    differences: list[Difference] = field(default_factory=list)
    steps: list[Data] = field(default_factory=list)  # each one's own error
    mapping: list[Data] = field(default_factory=list)  # where `transfer` has put each weight

    @property
    def changed(self) -> bool:
        return self.verdict == DIFFERS

    def __bool__(self) -> bool:
        return self.verdict == SAME

    def text(self, width: int = WIDTH) -> Text:
        column = max((len(label) for label, _ in self.rows), default=0) + 5
        rows = [hanging(f"{label}:", text.splitlines(), width, column, "dim") for label, text in self.rows]
        title = Text(visible(self.title), COLOURS[self.verdict])
        return Text("\n").join([title, Text(), *rows] if rows else [title])

    def __repr__(self) -> str:
        return self.text().plain

    def to_dict(self) -> Data:
        """Plain data, as in docs/porting.md."""
        return {"version": VERSION, **asdict(self), "rows": [{"label": a, "text": b} for a, b in self.rows]}

    @classmethod
    def from_dict(cls, data: Data) -> "Result":
        rows = [(row["label"], row["text"]) for row in data["rows"]]
        differences = [Difference(**each) for each in data["differences"]]
        return cls(data["title"], rows, data["verdict"], differences, data["steps"], data["mapping"])


def warned(result: Result, *labels: str) -> Result:
    if sentences := [f"{label}: {text}" for label, text in result.rows if label in labels]:
        warnings.warn("\n".join(sentences), stacklevel=3)
    return result

"""What `record`, `verify` and `transfer` have to say. Nothing here imports torch."""

from dataclasses import dataclass

from rich.text import Text

from ..reports.terminal import WIDTH, hanging
from ..reports.wording import visible

Row = tuple[str, str]  # a label and a sentence
CONVENTION, BY_NAME, NOT_CHECKED = "Convention", "By name", "Not checked"


class Unusable(ValueError):
    """A baseline or a module that cannot be used, so that nothing was compared. The message is complete."""


@dataclass(frozen=True, repr=False)
class Result:
    title: str
    rows: list[Row]
    changed: bool = False

    def text(self, width: int = WIDTH) -> Text:
        column = max((len(label) for label, _ in self.rows), default=0) + 5
        rows = [hanging(f"{label}:", text.splitlines(), width, column, "dim") for label, text in self.rows]
        title = Text(visible(self.title), "bold red" if self.changed else "bold green")
        return Text("\n").join([title, Text(), *rows] if rows else [title])

    def __repr__(self) -> str:
        return self.text().plain

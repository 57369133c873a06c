"""`transformer-spec explain`: what a clause demands, and what a cause means."""

import difflib
from collections.abc import Iterable

from rich.text import Text

from .. import runner
from ..core.causes import Cause
from ..core.clause import Clause, Need
from ..judging.causes import all_causes
from ..reports.terminal import hanging

CAUSES = all_causes()


def explain(id: str, width: int) -> Text:
    """A clause and a cause may share an id. Raises LookupError, with near ids, if neither has it."""
    clauses = {clause.id: clause for clause in runner.clauses(everything=True)}
    blocks = [_clause(clauses[id], width)] if id in clauses else []
    blocks += [_cause(CAUSES[id], width)] if id in CAUSES else []
    if blocks:
        return Text("\n\n").join(blocks)
    ids = sorted({*clauses, *CAUSES})
    near = [each for each in ids if id.lower() in each][:8] or difflib.get_close_matches(id.lower(), ids)
    hint = f"Did you mean {', '.join(near)}?" if near else "`transformer-spec explain` lists them all."
    raise LookupError(f"No clause or cause is called {id!r}. {hint}")


def listing(width: int) -> Text:
    clauses = [(clause.id, clause.statement) for clause in runner.clauses(everything=True)]
    causes = [(id, _does(cause)) for id, cause in CAUSES.items()]
    column = min(max(len(id) for id, _ in clauses + causes) + 4, width // 2)
    blocks = []
    for title, rows in ("Clauses", clauses), ("Causes", causes):
        lines = (hanging(id, [text], width, column, "cyan") for id, text in sorted(rows))
        blocks.append(Text("\n").join([Text(title, "bold"), *lines]))
    return Text("\n\n").join(blocks)


def _does(cause: Cause) -> str:
    return cause.does.replace("{}", "<...>")


def _clause(clause: Clause, width: int) -> Text:
    rows = {
        "States:": [clause.statement],
        "Source:": [clause.source],
        "Applies to:": [", ".join(clause.kinds) or "this project's own code; `check` does not run it"],
        "Needs:": [need.value for need in Need if need in clause.needs],
        "Test:": [f"{clause.function.__module__}.{clause.function.__name__}"],
    }
    return _block(f"{clause.id} (clause)", rows.items(), width)


def _cause(cause: Cause, width: int) -> Text:
    rows = {
        "Does:": [_does(cause)],
        "<...> is:": [way for way in cause.ways if way and "{}" in cause.does],
        "Should:": [cause.should],
        "Fix:": [cause.fix],
    }
    return _block(f"{cause.id} (cause: {cause.severity})", rows.items(), width)


def _block(title: str, rows: Iterable[tuple[str, list[str]]], width: int) -> Text:
    lines = (hanging(label, paragraphs, width, 14, "dim") for label, paragraphs in rows if paragraphs)
    return Text("\n").join([Text(title, "bold"), *lines])

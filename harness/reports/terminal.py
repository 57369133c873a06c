"""Reports as text. All of it goes through `Text`, which never reads a user's name as markup."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from .data import Data, is_harmless, own, with_status
from .wording import brief, claim, rows, score, skipped, some, spots, tally, visible

WIDTH = 120
ASPECTS = 15  # the column at which their status stands
SPOTS = 2  # of one cause, unless verbose
COLOURS = {
    **dict.fromkeys(("conforms", "passed", "holds"), "green"),
    **dict.fromkeys(("deviates", "fault", "failed", "fails"), "red"),
    **dict.fromkeys(("note", "not run"), "dim"),
    "variant": "cyan",
    **dict.fromkeys(("unchecked", "in part"), "yellow"),
}


def hanging(label: str, paragraphs: Iterable[str], width: int, column: int = 0, style: str = "") -> Text:
    """A label with wrapped paragraphs beside it, or below it when the screen is narrow."""
    head = f"  {visible(label)} ".ljust(column)
    below = len(head) > width // 2
    indent = " " * (6 if below else len(head))
    wrapper = textwrap.TextWrapper(width, indent, indent, break_long_words=False, break_on_hyphens=False)
    body = "\n".join(line for paragraph in paragraphs for line in wrapper.wrap(visible(paragraph)))
    if below or not body:
        return Text.assemble((head.rstrip(), style), body and f"\n{body}")
    return Text.assemble((head, style), body[len(head) :])


def report(data: Data, width: int = WIDTH, verbose: bool = False) -> Text:
    name = Text(visible(data.get("target") or data["name"]), "bold")
    title = Text.assemble(name, " ", (visible(claim(data)), COLOURS[data["verdict"]]), f" ({visible(score(data))})")
    column = max((len(finding["id"]) for finding in data["findings"]), default=0) + 5
    blocks = [title]
    if data.get("error"):
        blocks.append(hanging("Error:", data["error"].splitlines(), width, style="yellow"))
    designs = [] if verbose else [each for each in data["findings"] if is_harmless(each)]
    for finding in (each for each in data["findings"] if each not in designs):
        style = COLOURS["unchecked" if finding["blocks"] else finding["severity"]]
        blocks.append(hanging(finding["id"], _finding(finding, verbose), width, column, style))
    blocks.append(Text("\n").join([*(_aspect(each, width) for each in data["aspects"]), *_in_brief(designs, width)]))
    blocks.append(Text("\n").join(_footer(data, width, verbose)))
    if verbose:
        blocks.append(Text("\n").join(_clause(outcome, width) for outcome in data["clauses"]))
    return Text("\n\n").join(block for block in blocks if block)


def reports(found: Sequence[Data], width: int = WIDTH, verbose: bool = False) -> Text:
    """All that one target holds."""
    blocks = [report(data, width, verbose) for data in own(found)]
    blocks += [hanging("Skipped:", [names], width, style="dim")] if (names := skipped(found)) else []
    return Text("\n\n").join(blocks)


def summary(found: Sequence[Data], width: int = WIDTH, marking: bool = False) -> Text:
    """One row for each module of a run, or for each submission."""
    table = {visible(name): brief(each) for name, each in rows(found, marking).items()}
    column = max(map(cell_len, table))
    lines = [Text(f"{tally(found, marking)}\n", "bold")]
    for name, (status, reason) in table.items():
        row = Text.assemble((f"  {status:11}", COLOURS[status]), set_cell_size(name, column + 2), visible(reason))
        row.rstrip()
        row.truncate(max(width, column + 45), overflow="ellipsis")
        lines.append(row)
    return Text("\n").join(lines)


def _aspect(aspect: Data, width: int) -> Text:
    status = aspect["status"]
    if not status:
        return hanging(aspect["name"], ["; ".join(aspect["details"])], width, ASPECTS, "dim")
    label = f"{aspect['name']:{ASPECTS - 2}}{status}"
    line = hanging(label, ["; ".join(aspect["details"])], width, ASPECTS + 11)
    line.stylize(COLOURS[status], ASPECTS, ASPECTS + len(status))
    return line


def _in_brief(harmless: Sequence[Data], width: int) -> Iterator[Text]:
    """Designs are in the arithmetic already, and take one line together."""
    if ids := [each["id"] for each in harmless if each["severity"] == "variant"]:
        yield hanging("Variants", [", ".join(ids)], width, ASPECTS, COLOURS["variant"])
    if notes := [f"{each['id']}: {each['summary']}" for each in harmless if each["severity"] == "note"]:
        yield hanging("Notes", notes, width, ASPECTS, "dim")


def _finding(finding: Data, verbose: bool) -> Iterator[str]:
    harmless = is_harmless(finding)
    yield f"{finding['severity'].capitalize()}: {finding['summary']}" if harmless else finding["summary"]
    if finding.get("same_as"):
        yield f"It is the same line as in {finding['same_as']}."
        return
    yield from (finding["should"], finding["evidence"])
    yield from (f"As a result: {consequence}" for consequence in finding["consequences"])
    yield f"Fix: {finding['fix']}" if finding["severity"] == "fault" else finding["fix"]
    found = spots(finding, len(finding["places"]) if verbose else 1)
    for where, code in found if verbose else found[:SPOTS]:
        yield from (f"At {where}", f"    {code}")
    if not verbose and len(found) > SPOTS:
        yield f"And at {len(found) - SPOTS} more."


def _footer(data: Data, width: int, verbose: bool) -> Iterator[Text]:
    if data.get("built_as"):
        yield hanging("Built as:", [data["built_as"]], width, style="dim")
    if data.get("parts"):
        yield hanging("Its parts:", [", ".join(data["parts"])], width, style="dim")
    if data["reading"] and (verbose or not data["aspects"]):
        yield hanging("Read as:", _packed(data["reading"], width - len("  Read as: ")), width, style="dim")
    if failed := [outcome["id"] for outcome in with_status(data, "failed")]:
        yield hanging("Failing:", [some(failed, 3)], width, style="dim")
    yield from (hanging("Warning:", [warning], width, style="yellow") for warning in data["warnings"])


def _packed(phrases: Sequence[str], width: int) -> list[str]:
    """Lines that break between phrases, not inside "q = w_q"."""
    lines = [phrases[0]]
    for phrase in phrases[1:]:
        joined = f"{lines[-1]}; {phrase}"
        lines[-1:] = [joined] if len(joined) < width else [f"{lines[-1]};", phrase]
    return lines


def _clause(outcome: Data, width: int) -> Text:
    line = f"{outcome['id']}: {outcome['detail']}" if outcome["detail"] else outcome["id"]
    return hanging(outcome["status"], line.splitlines(), width, 11, COLOURS[outcome["status"]])

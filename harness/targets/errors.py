"""Say what went wrong with a target, at the user's own line."""

import functools
import linecache
import re
import sysconfig
import traceback
from pathlib import Path

from ..reports.wording import location, split_cell
from .notebooks import cells

LIBRARIES = [Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]
FRAME = re.compile(r'File "(.*)", line (\d+) in')
ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


class TargetError(ValueError):
    """A target that cannot be used as it was written. The message is complete."""


def describe(error: BaseException) -> str:
    if isinstance(error, TargetError):
        return "\n".join([str(error), *getattr(error, "__notes__", [])[:1]])
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    spots = [(frame.filename, frame.lineno, frame.line) for frame in frames]
    message = str(error)[:1000]
    if isinstance(error, SyntaxError):
        message = error.msg
        if error.filename and is_users(error.filename):
            spots.append((error.filename, error.lineno, error.text))
    lines = [f"{type(error).__name__}: {message}".removesuffix(": ")]
    for file, line, code in spots[-1:]:
        lines += [f"At {location(file, line)}", f"    {(code or '').strip()}"]
    if isinstance(error, SystemExit | EOFError):
        lines.append('The target is imported, with no input. Put script code under `if __name__ == "__main__":`.')
    return "\n".join([*lines, *getattr(error, "__notes__", [])])


def where_it_stood(stack: str) -> list[str]:
    """The user's innermost line in a dump by faulthandler, which spells what is not ASCII as escapes."""
    frames = [(_unescaped(file), int(line)) for file, line in FRAME.findall(stack)]
    for file, line in frames:
        if is_users(file):
            return [f"It stood at {location(file, line)}", f"    {_code(file, line)}"]
    return []


def _code(file: str, line: int) -> str:
    notebook, cell = split_cell(file)
    if cell is None:
        return linecache.getline(file, line).strip()
    return "".join(cells(notebook).get(file, "").split("\n")[line - 1 : line]).strip()


def _unescaped(text: str) -> str:
    return ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    installed = "site-packages" in Path(file).parts or any(Path(file).is_relative_to(each) for each in LIBRARIES)
    return not file.startswith("<") and not installed

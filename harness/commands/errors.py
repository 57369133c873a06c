"""Say what went wrong with a target, at the user's own line."""

import sysconfig
import traceback
from pathlib import Path

from ..reports.wording import location

LIBRARIES = [Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))]


class TargetError(ValueError):
    """A target that cannot be used as it was written. The message is complete."""


def describe(error: BaseException) -> str:
    if isinstance(error, TargetError):
        return str(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    spots = [(frame.filename, frame.lineno, frame.line) for frame in frames]
    message = str(error)[:1000]
    if isinstance(error, SyntaxError):
        message = error.msg
        if error.filename and _is_users(error.filename):
            spots.append((error.filename, error.lineno, error.text))
    lines = [f"{type(error).__name__}: {message}".removesuffix(": ")]
    for file, line, code in spots[-1:]:
        lines += [f"At {location(file, line)}", f"    {(code or '').strip()}"]
    if isinstance(error, SystemExit | EOFError):
        lines.append('The target is imported, with no input. Put script code under `if __name__ == "__main__":`.')
    return "\n".join([*lines, *getattr(error, "__notes__", [])])


def _is_users(file: str) -> bool:
    return not file.startswith("<") and not any(Path(file).is_relative_to(each) for each in LIBRARIES)

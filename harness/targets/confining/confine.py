"""From here on, this process changes none of the user's files. That guards against accidents, and is no sandbox."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from ..loading.guard import STARTS_A_PROGRAM, in_a_librarys_import
from . import landlock
from .diverting import divert
from .overlay import Overlay

DEVICES = "/dev", "/proc"


def confine(scratch: str, outputs: Sequence[str] = ()) -> None:
    """What it writes goes to `scratch`, but for the folders of `outputs` and the download caches."""
    temporary = os.path.join(scratch, "tmp")
    os.makedirs(temporary, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    free = tuple(map(os.path.abspath, [scratch, *outputs, *_download_caches(), *DEVICES, os.devnull]))
    if not landlock.restrict(free):
        sys.addaudithook(_refuse_programs)
    divert(Overlay(os.path.join(scratch, "files"), free))


def _download_caches() -> list[str]:
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    hub_home = os.environ.get("HF_HOME", os.path.join(cache, "huggingface"))
    folders = [os.path.join(os.environ.get("TORCH_HOME", os.path.join(cache, "torch")), "hub")]
    for name in ("hub", "xet") if find_spec("huggingface_hub") else ():
        folders.append(os.path.expanduser(os.environ.get(f"HF_{name.upper()}_CACHE", os.path.join(hub_home, name))))
        with contextlib.suppress(OSError):  # then downloads go to the scratch folder
            os.makedirs(folders[-1], exist_ok=True)
    return [folder for folder in folders if os.path.isdir(folder)]


def _refuse_programs(event: str, _: tuple[Any, ...]) -> None:
    """A fork keeps the overlay. Another program has none, and nothing else would stop its writes."""
    if event in STARTS_A_PROGRAM and event != "os.fork" and not in_a_librarys_import():
        raise PermissionError("transformer-spec cannot keep another program from changing your files on this system")

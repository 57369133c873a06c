"""A baseline's folder: a manifest, and one file of tensors that is named after the digest of both.

The manifest is replaced last and in one step, so that at any moment the folder holds one whole baseline or the other.
Nothing here imports torch.
"""

import contextlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any

from .result import Unusable

MANIFEST = "transformer-spec.json"
FORMAT = 3


def require_room(folder: Path, overwrite: bool) -> None:
    if any(os.path.lexists(each) and not each.is_dir() for each in (folder, *folder.parents)):
        raise Unusable(f"Cannot record in {folder}: a file is in the way of that folder.")
    if not overwrite and os.path.lexists(folder / MANIFEST):
        raise Unusable(f"{folder} holds a baseline already. To replace it, pass --overwrite (overwrite=True).")


def install(folder: Path, text: bytes, data: bytes, overwrite: bool) -> None:
    """`text` is the manifest's, and `data` the tensors'."""
    require_room(folder, overwrite)
    earlier, own = None, tensor_file(folder, json.loads(text))
    with contextlib.suppress(Unusable):
        earlier = tensor_file(folder, manifest_in(folder))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _replace(own, data)
        _replace(folder / MANIFEST, text)
        if earlier and earlier != own:
            earlier.unlink(missing_ok=True)
    except OSError as error:
        raise Unusable(f"Cannot write to {folder}: {error.strerror}.") from None


def copy(source: Path, folder: Path, overwrite: bool) -> None:
    data = tensor_file(source, manifest_in(source)).read_bytes()
    install(folder, (source / MANIFEST).read_bytes(), data, overwrite)


def manifest_in(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise Unusable(f"There is no baseline in {folder}. Run `record` on the code before the change.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
    if not (isinstance(manifest, dict) and type(manifest.get("format")) is int):
        raise damaged(folder, f"{MANIFEST} states no format")
    if manifest["format"] > FORMAT:
        found = f"The baseline in {folder} has format {manifest['format']}"
        raise Unusable(f"{found}, and this release reads up to {FORMAT}. Upgrade transformer-spec.")
    return manifest


def tensor_file(folder: Path, manifest: dict[str, Any]) -> Path:
    if not re.fullmatch("[0-9a-f]{64}", str(manifest.get("sha256"))):
        raise damaged(folder, f"{MANIFEST} holds no digest")
    return folder / f"tensors-{str(manifest['sha256'])[:16]}.safetensors"


def damaged(folder: Path, reason: str) -> Unusable:
    return Unusable(f"The baseline in {folder} is damaged: {reason}. Restore it, or record the old code again.")


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)

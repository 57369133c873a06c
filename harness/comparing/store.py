"""A baseline on disk: a manifest, and one file of tensors that is named after the digest of both.

The manifest is replaced last and in one step, so that at any moment the folder holds one whole baseline or the other.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ..core.case import Case
from ..core.weights import Slot
from .result import Unusable
from .snapshot import FORMAT, Facts, Snapshot
from .trials import Trial

MANIFEST = "transformer-spec.json"
CASE = "inputs", "padding", "pairs"


def require_room(folder: Path, overwrite: bool) -> None:
    if any(os.path.lexists(each) and not each.is_dir() for each in (folder, *folder.parents)):
        raise Unusable(f"Cannot record in {folder}: a file is in the way of that folder.")
    if not overwrite and os.path.lexists(folder / MANIFEST):
        raise Unusable(f"{folder} holds a baseline already. To replace it, pass --overwrite (overwrite=True).")


def save(snapshot: Snapshot, folder: Path, overwrite: bool) -> int:
    """Returns the number of bytes written."""
    tensors = {f"weight/{key}": slot.read().squeeze() for key, slot in snapshot.weights.items()}
    tensors |= {f"step/{key}": value for key, value in snapshot.steps.items()}
    tensors |= {f"usage/{key}": value for key, value in snapshot.usage.items()}
    trials = []
    for number, (trial, results) in enumerate(snapshot.trials):
        given = {f"{part}/{key}": value for part in CASE for key, value in getattr(trial.case, part).items()}
        tensors |= {f"{number}/{key}": value for key, value in (given | results).items()}
        fields = {key: value for key, value in vars(trial).items() if key != "case"}
        trials.append(fields | {"tensors": [*given, *results]})
    data = safetensors.torch.save({key: value.contiguous().clone() for key, value in tensors.items()})
    manifest = {**asdict(snapshot.facts), "trials": trials}
    manifest["sha256"] = _digest(manifest, data)
    text = json.dumps(manifest, indent=1).encode() + b"\n"
    require_room(folder, overwrite)
    earlier, own = None, _tensor_file(folder, manifest)
    with contextlib.suppress(Unusable):
        earlier = _tensor_file(folder, _manifest(folder))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _replace(own, data)
        _replace(folder / MANIFEST, text)
        if earlier and earlier != own:
            earlier.unlink(missing_ok=True)
    except OSError as error:
        raise Unusable(f"Cannot write to {folder}: {error.strerror}.") from None
    return len(data) + len(text)


def load(folder: Path) -> Snapshot:
    manifest = _manifest(folder)
    file = _tensor_file(folder, manifest)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise _damaged(folder, f"{file.name} cannot be read ({error.strerror})") from None
    if manifest.pop("sha256") != _digest(manifest, data):
        raise _damaged(folder, f"{MANIFEST} or {file.name} is not as it was written")
    try:
        return _parsed(manifest, safetensors.torch.load(data))
    except (KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise _damaged(folder, f"it does not follow format {manifest['format']} ({error})") from None


def _parsed(manifest: dict[str, Any], tensors: dict[str, Tensor]) -> Snapshot:
    trials = []
    for number, fields in enumerate(manifest.pop("trials")):
        own = {key: tensors[f"{number}/{key}"] for key in fields.pop("tensors")}
        inputs, padding, pairs = (_taken(own, f"{part}/") for part in CASE)
        trials.append((Trial(case=Case(inputs, padding, pairs), **fields), own))
    manifest["weights"] = {key: at and tuple(at) for key, at in manifest["weights"].items()}
    weights = {key: Slot((tensors[f"weight/{key}"],)) for key in manifest["weights"]}
    return Snapshot(Facts(**manifest), weights, trials, _taken(tensors, "step/"), _taken(tensors, "usage/"))


def _taken(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}


def _manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise Unusable(f"There is no baseline in {folder}. Run `record` on the code before the change.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
    if not (isinstance(manifest, dict) and type(manifest.get("format")) is int):
        raise _damaged(folder, f"{MANIFEST} states no format")
    if manifest["format"] > FORMAT:
        found = f"The baseline in {folder} has format {manifest['format']}"
        raise Unusable(f"{found}, and this release reads up to {FORMAT}. Upgrade transformer-spec.")
    return manifest


def _tensor_file(folder: Path, manifest: dict[str, Any]) -> Path:
    if not re.fullmatch("[0-9a-f]{64}", str(manifest.get("sha256"))):
        raise _damaged(folder, f"{MANIFEST} holds no digest")
    return folder / f"tensors-{str(manifest['sha256'])[:16]}.safetensors"


def _digest(manifest: dict[str, Any], data: bytes) -> str:
    """Of the manifest's content rather than its bytes, which a formatter or git's line endings may change."""
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    digest.update(data)
    return digest.hexdigest()


def _damaged(folder: Path, reason: str) -> Unusable:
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

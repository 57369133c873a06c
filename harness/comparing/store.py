"""A snapshot as the bytes of a baseline, and back."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from ..core.case import Case
from ..core.weights import Slot
from .examples import decoded, encoded
from .folder import MANIFEST, damaged, install, manifest_in, tensor_file
from .snapshot import Facts, Snapshot
from .trials import Trial

CASE = "inputs", "padding", "pairs"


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
    example: dict[str, Tensor] = {}
    manifest = {**asdict(snapshot.facts), "trials": trials, "example": encoded(snapshot.example, example)}
    tensors |= example
    data = safetensors.torch.save({key: value.contiguous().clone() for key, value in tensors.items()})
    manifest["sha256"] = _digest(manifest, data)
    text = json.dumps(manifest, indent=1).encode() + b"\n"
    install(folder, text, data, overwrite)
    return len(data) + len(text)


def load(folder: Path) -> Snapshot:
    manifest = manifest_in(folder)
    file = tensor_file(folder, manifest)
    try:
        data = file.read_bytes()
    except OSError as error:
        raise damaged(folder, f"{file.name} cannot be read ({error.strerror})") from None
    if manifest.pop("sha256") != _digest(manifest, data):
        raise damaged(folder, f"{MANIFEST} or {file.name} is not as it was written")
    try:
        return _parsed(manifest, safetensors.torch.load(data))
    except (KeyError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise damaged(folder, f"it does not follow format {manifest['format']} ({error})") from None


def _parsed(manifest: dict[str, Any], tensors: dict[str, Tensor]) -> Snapshot:
    trials = []
    for number, fields in enumerate(manifest.pop("trials")):
        own = {key: tensors[f"{number}/{key}"] for key in fields.pop("tensors")}
        inputs, padding, pairs = (_taken(own, f"{part}/") for part in CASE)
        trials.append((Trial(case=Case(inputs, padding, pairs), **fields), own))
    manifest["weights"] = {key: at and tuple(at) for key, at in manifest["weights"].items()}
    weights = {key: Slot((tensors[f"weight/{key}"],)) for key in manifest["weights"]}
    example = decoded(manifest.pop("example", None), tensors)
    return Snapshot(Facts(**manifest), weights, trials, _taken(tensors, "step/"), _taken(tensors, "usage/"), example)


def _taken(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensors.pop(key) for key in list(tensors) if key.startswith(prefix)}


def _digest(manifest: dict[str, Any], data: bytes) -> str:
    """Of the manifest's content rather than its bytes, which a formatter or git's line endings may change."""
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    digest.update(data)
    return digest.hexdigest()

"""Stored results of the tutorial's model: a readable manifest, and one tensor file for each mask setting."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

FOLDER = Path(__file__).parent
VERSION = 1
MASKINGS = ("none", "padding", "triangular")
REMEDY = "Restore it from git, or write new goldens with `nox -s golden`."


@dataclass(frozen=True)
class Golden:
    """One trained model. Each row of its inputs and results is one decoding step of one sentence."""

    masking: str
    manifest: dict
    weights: dict[str, Tensor]  # by the tutorial's names; the positional table has only the rows in use
    inputs: dict[str, Tensor]  # src and tgt
    results: dict[str, Tensor]  # the logits, and each attention's map under its module's name


def read_manifest() -> dict:
    manifest = json.loads(_existing("manifest.json").read_text(encoding="utf-8"))
    if manifest.get("version") != VERSION:
        raise ValueError(f"golden/manifest.json has version {manifest.get('version')}, expected {VERSION}. {REMEDY}")
    return manifest


def read(masking: str) -> Golden:
    try:
        tensors = load_file(_existing(f"{masking}.safetensors"))
    except SafetensorError as error:
        raise ValueError(f"golden/{masking}.safetensors is damaged ({error}). {REMEDY}") from error
    groups = {"weights": {}, "inputs": {}, "results": {}}
    for key, tensor in tensors.items():
        group, name = key.split("/")
        groups[group][name] = tensor
    return Golden(masking, read_manifest(), **groups)


def _existing(name: str) -> Path:
    if not (FOLDER / name).is_file():
        raise FileNotFoundError(f"golden/{name} is missing. {REMEDY}")
    return FOLDER / name

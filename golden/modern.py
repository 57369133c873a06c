"""Stored results of today's decoder: modern.json says what modern.safetensors holds."""

import json
from dataclasses import dataclass

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from . import REMEDY, _existing

VERSION = 1


@dataclass(frozen=True)
class Golden:
    manifest: dict
    weights: dict[str, Tensor]
    ids: Tensor
    results: dict[str, Tensor]


def read() -> Golden:
    manifest = json.loads(_existing("modern.json").read_text(encoding="utf-8"))
    if manifest.get("version") != VERSION:
        raise ValueError(f"golden/modern.json has version {manifest.get('version')}, expected {VERSION}. {REMEDY}")
    try:
        tensors = load_file(_existing("modern.safetensors"))
    except SafetensorError as error:
        raise ValueError(f"golden/modern.safetensors is damaged ({error}). {REMEDY}") from error

    def group(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    return Golden(manifest, group("weights/"), tensors["inputs/ids"], group("results/"))

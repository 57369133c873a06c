"""A run on disk: one safetensors file with versioned JSON in its header, so one rename replaces all of it."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from torch import Tensor

from .errors import InputError
from .run import Recipe, Run, new_model
from .text import numbered

FILE_NAME = "checkpoint.safetensors"
VERSION = 1


def save(run: Run, directory: Path) -> None:
    tensors = {f"model.{name}": tensor for name, tensor in run.model.state_dict().items()}
    for index, state in run.optimizer_state.items():
        tensors |= {f"optimizer.{index}.{name}": tensor for name, tensor in state.items()}
    description = {
        "version": VERSION,
        "recipe": asdict(run.recipe),
        "corpus_digest": run.corpus_digest,
        "step": run.step,
        "source_tokens": list(run.src_dict.w2i),
        "target_tokens": list(run.tgt_dict.w2i),
    }
    directory.mkdir(parents=True, exist_ok=True)
    partial = directory / f"{FILE_NAME}.partial"
    with partial.open("wb") as file:
        file.write(serialise(tensors, {"run": json.dumps(description, ensure_ascii=False)}))
        file.flush()
        os.fsync(file.fileno())
    partial.replace(directory / FILE_NAME)


def load(directory: Path) -> Run:
    path = directory / FILE_NAME
    if not path.is_file():
        raise InputError(f"{directory} has no {FILE_NAME}; `transformer-demo train` writes one")
    try:
        return _read(path)
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint of this program: {error!r:.200}") from None


def _read(path: Path) -> Run:
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["run"])
        if description["version"] != VERSION:
            raise InputError(f"{path} has format version {description['version']!r}, expected {VERSION}")
        weights: dict[str, Tensor] = {}
        optimizer_state: dict[int, dict[str, Tensor]] = {}
        for key in file.keys():  # noqa: SIM118 (not a dict)
            owner, name = key.split(".", 1)
            tensor = file.get_tensor(key).clone()  # a view would keep the file mapped while it is replaced
            if owner == "model":
                weights[name] = tensor
            else:
                index, name = name.split(".")
                optimizer_state.setdefault(int(index), {})[name] = tensor
    recipe = Recipe(**description["recipe"])
    src_dict, tgt_dict = numbered(description["source_tokens"]), numbered(description["target_tokens"])
    model = new_model(recipe, src_dict, tgt_dict)
    model.load_state_dict(weights)
    return Run(recipe, description["corpus_digest"], src_dict, tgt_dict, model, description["step"], optimizer_state)

"""A run on disk: one safetensors file with versioned JSON in its header, so one rename replaces all of it."""

import hashlib
import json
import os
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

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
        "tensor_digest": _digest(tensors),
    }
    try:
        _write(serialise(tensors, {"run": json.dumps(description, ensure_ascii=False)}), directory)
    except OSError as error:
        raise InputError(f"the checkpoint cannot be written to {directory}: {error}") from None


def _write(data: bytes, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    partial = directory / f"{FILE_NAME}.partial"
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(directory / FILE_NAME)


def load(directory: Path) -> Run:
    path = directory / FILE_NAME
    if not path.is_file():
        raise InputError(f"{directory} has no {FILE_NAME}; `transformer-demo train` writes one")
    try:
        return _read(path)
    except KeyError as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint of this program: it lacks {error}") from None
    except (SafetensorError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is not a checkpoint of this program: {error!s:.200}") from None


def _read(path: Path) -> Run:
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["run"])
        if description["version"] != VERSION:
            raise InputError(f"{path} has format version {description['version']!r}, expected {VERSION}")
        # A view would keep the file mapped while it is replaced.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
    if description.get("tensor_digest") not in (None, _digest(tensors)):
        raise ValueError("its tensors are not the ones that were saved")
    weights: dict[str, Tensor] = {}
    optimizer_state: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        owner, name = key.split(".", 1)
        if owner == "model":
            weights[name] = tensor
        else:
            index, name = name.split(".")
            optimizer_state.setdefault(int(index), {})[name] = tensor
    recipe = Recipe(**description["recipe"])
    _check_header(description, recipe, weights)
    _check_tensors(weights, optimizer_state, description["step"])
    src_dict, tgt_dict = numbered(description["source_tokens"]), numbered(description["target_tokens"])
    model = new_model(recipe, src_dict, tgt_dict)
    model.load_state_dict(weights)
    return Run(recipe, description["corpus_digest"], src_dict, tgt_dict, model, description["step"], optimizer_state)


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(serialise({name: tensors[name]}))
    return digest.hexdigest()


def _check_header(description: dict[str, Any], recipe: Recipe, weights: dict[str, Tensor]) -> None:
    def expect(holds: bool, name: str, value: object, expected: str) -> None:
        if not holds:
            raise ValueError(f"its {name} is {value!r:.40}, expected {expected}")

    for field in fields(recipe):
        value = getattr(recipe, field.name)
        if field.type is int:
            least = 0 if field.name == "seed" else 1
            expect(type(value) is int and value >= least, field.name, value, f"a whole number from {least}")
        else:
            expect(type(value) in (int, float) and value >= 0, field.name, value, "a number from 0")
    # Before a model of these sizes is built.
    expect(recipe.width == weights["src_word_emb.weight"].size(-1), "width", recipe.width, "that of its weights")
    expect(f"encoder.layers.{recipe.layers - 1}.norm1.weight" in weights, "depth", recipe.layers, "that of its weights")
    step, corpus = description["step"], description["corpus_digest"]
    expect(type(step) is int and 0 <= step <= recipe.steps, "step", step, f"a whole number up to {recipe.steps}")
    expect(isinstance(corpus, str), "corpus_digest", corpus, "text")
    for name in "source_tokens", "target_tokens":
        tokens = description[name]
        is_text = isinstance(tokens, list) and all(isinstance(token, str) for token in tokens)
        expect(is_text and "<unk>" in tokens, name, tokens, "a list of words with <unk> among them")


def _check_tensors(weights: dict[str, Tensor], optimizer_state: dict[int, dict[str, Tensor]], step: int) -> None:
    """What training never leaves behind. In a file with no digest, this is the only sign of damage."""
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise ValueError(f"{name} is not finite")
        if weight.dim() == 2 and not weight.any(dim=1).all():
            raise ValueError(f"{name} has a row of zeros")
    if any(state["step"] != step for state in optimizer_state.values()):
        raise ValueError(f"its optimiser is not at step {step}")

"""A module's state dict as safetensors."""

import json
from pathlib import Path

import safetensors.torch
import torch
from rich.filesize import decimal
from torch import Tensor, nn

from ..comparing.result import Unusable
from ..reports.wording import count, some

INDEX = ".safetensors.index.json"


def read(module: nn.Module, path: Path) -> None:
    """From a file, an index of shards, or a folder with either. It must hold every parameter, and nothing unknown.

    Of tied weights, one name will do.
    """
    own, filled, extra = module.state_dict(keep_vars=True), dict[Tensor, str](), list[str]()
    try:
        for file in _files(path):
            tensors = safetensors.torch.load_file(file)
            for name in (name for name in tensors if name in own):
                if (first := filled.setdefault(own[name], name)) != name:
                    _require_tied(path, {first: tensors.get(first, own[first]), name: tensors[name]})
            extra += module.load_state_dict(tensors, strict=False).unexpected_keys
    except (OSError, RuntimeError, KeyError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise Unusable(f"Cannot load {path}, which must be a safetensors file of the module: {error}") from None
    missing = [name for name, each in own.items() if each not in filled]
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    missing = [name for name in missing if name not in buffers or name.endswith(("running_mean", "running_var"))]
    problems = [f"it {verb} {some(names, 3)}" for verb, names in (("lacks", missing), ("also has", extra)) if names]
    if problems:
        raise Unusable(f"{path} does not fit {type(module).__name__}: {'; '.join(problems)}.")


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = sorted(path.glob(f"*{INDEX}")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            raise Unusable(f"{path} must hold one safetensors file or one *{INDEX}, and holds {len(found)}.")
        path = found[0]
    if not path.name.endswith(INDEX):
        return [path]
    return [path.with_name(name) for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values()))]


def _require_tied(path: Path, pair: dict[str, Tensor]) -> None:
    first, second = (each.detach().cpu() for each in pair.values())
    if not torch.equal(first, second.to(first.dtype)):
        raise Unusable(f"{' and '.join(pair)} differ in {path}, and the module ties them. Untie them in the module.")


def write(module: nn.Module, file: Path) -> str:
    """With tied weights under each of their names, as `load_state_dict` wants. Says how much."""
    tensors = {name: each.cpu().contiguous().clone() for name, each in module.state_dict().items()}
    try:
        safetensors.torch.save_file(tensors, file)
    except (OSError, safetensors.SafetensorError) as error:
        raise Unusable(f"Cannot write {file.name}: {error}.") from None
    return f"{count(len(tensors), 'tensor')} ({decimal(file.stat().st_size)})"

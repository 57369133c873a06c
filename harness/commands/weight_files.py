"""A module's state dict as safetensors."""

import json
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from rich.filesize import decimal
from torch import Tensor, nn

from ..comparing.deferred import defer
from ..comparing.result import Unusable
from ..reports.wording import count, some
from .outputs import INDEX, index_of, shards_of


def read(module: nn.Module, path: Path) -> None:
    """From a file, an index of shards, or a folder with either. It must hold every parameter, and nothing unknown.

    Of tied weights, one name will do.
    """
    own, filled, extra = module.state_dict(keep_vars=True), dict[Tensor, str](), list[str]()
    try:
        for file in _files(path):
            tensors = _at_hand(file, own, filled)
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


def leave_in(module: nn.Module, folder: Path) -> None:
    """Of a module that was loaded from there: let go of each matrix that a file holds as it is, under its own name."""
    own = dict(module.named_parameters())
    for file in _files(folder):
        with safetensors.safe_open(file, "pt") as opened:
            for name in (name for name in opened.keys() if name in own and own[name].ndim > 1):  # noqa: SIM118
                if [*own[name].shape] == (part := opened.get_slice(name)).get_shape() and own[name][:2].equal(part[:2]):
                    defer(own[name], partial(_tensor, file, name))


def _at_hand(file: Path, own: Mapping[str, Tensor], filled: dict[Tensor, str]) -> dict[str, Tensor]:
    """The file's tensors. Those for parameters on the meta device stay in it."""
    with safetensors.safe_open(file, "pt") as opened:
        for name in (name for name in opened.keys() if name in own and own[name].is_meta):  # noqa: SIM118
            if (shape := opened.get_slice(name).get_shape()) != [*own[name].shape]:
                raise RuntimeError(f"{name} has the shape {shape}, expected {[*own[name].shape]}")
            defer(own[name], partial(_tensor, file, name))
            filled[own[name]] = name
        return {name: opened.get_tensor(name) for name in opened.keys() if name not in own or not own[name].is_meta}  # noqa: SIM118


def _tensor(file: Path, name: str) -> Tensor:
    with safetensors.safe_open(file, "pt") as opened:
        tensor: Tensor = opened.get_tensor(name)
    return tensor


def _files(path: Path) -> list[Path]:
    path = path if path.exists() or not index_of(path).exists() else index_of(path)
    if path.is_dir():
        found = sorted(path.glob(f"*{INDEX}")) or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            raise Unusable(f"{path} must hold one safetensors file or one *{INDEX}, and holds {len(found)}.")
        path = found[0]
    if not path.name.endswith(INDEX):
        return [path]
    return shards_of(path)


def _require_tied(path: Path, pair: dict[str, Tensor]) -> None:
    first, second = (each.detach().cpu() for each in pair.values())
    if not torch.equal(first, second.to(first.dtype)):
        raise Unusable(f"{' and '.join(pair)} differ in {path}, and the module ties them. Untie them in the module.")


@dataclass
class Writer:
    """One file or, where parameters are deferred, a shard for each layer and an index."""

    file: Path
    shards: dict[str, str] = field(default_factory=dict)  # by tensor

    def require_room(self, module: nn.Module) -> None:
        needed = sum(each.nbytes for each in module.state_dict().values() if not nn.parameter.is_lazy(each))
        if needed > (free := shutil.disk_usage(self.file.parent).free):
            raise Unusable(f"{self.file.name} needs {decimal(needed)}, and its disk has {decimal(free)} free.")

    def shard(self, tensors: dict[str, Tensor]) -> None:
        """Its name is new, so that the shards of an earlier run stay whole until the index is replaced."""
        name = f"{self.file.stem}-{len({*self.shards.values()}) + 1:05}-{secrets.token_hex(4)}.safetensors"
        _save(tensors, self.file.with_name(name))
        self.shards |= dict.fromkeys(tensors, name)

    def finish(self, module: nn.Module) -> str:
        """With tied weights under each of their names, as `load_state_dict` wants. Says how much went where."""
        state = module.state_dict(keep_vars=True)
        rest = {name: each for name, each in state.items() if name not in self.shards}
        if self.shards:
            self.shard(rest)
            index_of(self.file).write_text(json.dumps({"metadata": {}, "weight_map": self.shards}, indent=1))
        else:
            _save(rest, self.file)
        size = sum(each.stat().st_size for each in self.file.parent.glob("*.safetensors"))
        return f"{count(len(state), 'tensor')} ({decimal(size)})"


def _save(tensors: dict[str, Tensor], file: Path) -> None:
    try:
        safetensors.torch.save_file({name: x.detach().cpu().contiguous().clone() for name, x in tensors.items()}, file)
    except (OSError, safetensors.SafetensorError) as error:
        raise Unusable(f"Cannot write {file.name}: {error}.") from None

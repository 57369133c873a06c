"""A module's state dict as a safetensors file."""

import os
import secrets
import tempfile
from pathlib import Path

import safetensors.torch
from rich.filesize import decimal
from torch import nn

from ..comparing.result import Unusable
from ..reports.wording import count, some

SUFFIX = ".safetensors"


def read(module: nn.Module, file: Path) -> None:
    """Every parameter must be in the file, and nothing else. Of tied ones, one name will do."""
    try:
        tensors = safetensors.torch.load_file(file)
        extra = module.load_state_dict(tensors, strict=False).unexpected_keys
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise Unusable(f"Cannot load {file}, which must be a safetensors file of the module: {error}") from None
    filled = {id(each) for name, each in module.named_parameters(remove_duplicate=False) if name in tensors}
    missing = [name for name, each in module.named_parameters() if id(each) not in filled]
    problems = [f"it {verb} {some(names, 3)}" for verb, names in (("lacks", missing), ("also has", extra)) if names]
    if problems:
        raise Unusable(f"{file} does not fit {type(module).__name__}: {'; '.join(problems)}.")


def require_room(file: Path, overwrite: bool) -> None:
    """Tried before the work, which may be long."""
    if file.suffix != SUFFIX:
        raise Unusable(f"--out takes a file that ends in {SUFFIX}, not {file}.")
    if os.path.lexists(file) and not overwrite:
        raise Unusable(f"{file} exists already. To replace it, pass --overwrite.")
    try:
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise Unusable(f"Cannot write {file}: {error.strerror}.") from None


def write(module: nn.Module, file: Path) -> str:
    """In one step, and with tied weights under each of their names, as `load_state_dict` wants. Says how much."""
    tensors = {name: each.cpu().contiguous().clone() for name, each in module.state_dict().items()}
    partial = file.with_name(f".{file.name}.{secrets.token_hex(4)}.partial")
    try:
        safetensors.torch.save_file(tensors, partial)
        os.replace(partial, file)
    except (OSError, safetensors.SafetensorError) as error:
        raise Unusable(f"Cannot write {file}: {error}.") from None
    finally:
        partial.unlink(missing_ok=True)
    return f"{count(len(tensors), 'tensor')} ({decimal(file.stat().st_size)})"

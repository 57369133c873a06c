"""A model of transformers as a target: `hf:NAME`, `hf:NAME@REVISION`, or a folder written by `save_pretrained`."""

import contextlib
import copy
import os
import sys
from collections.abc import Collection
from importlib.util import find_spec
from os.path import isfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from .errors import TargetError
from .loading.folders import groups

if TYPE_CHECKING:
    from torch import nn

PREFIX = "hf:"
WEIGHTS = "*.safetensors", "pytorch_model*.bin"


def names_one(target: str) -> bool:
    folder = Path(target)
    is_saved = isfile(folder / "config.json") and (_has_weights(folder) or not any(folder.rglob("*.py")))
    return target.startswith(PREFIX) or (is_saved and not groups(folder))  # beside code, the code is what is meant


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in WEIGHTS)


def load(target: str, most: int | None = None) -> "nn.Module":
    """With its own weights, in the dtype in which they are stored. No pickle is read and none of its code is run.

    Where `most` is given, one with more parameters or with no weights at all comes on the meta device.
    """
    if not find_spec("transformers"):
        raise TargetError(f"{target} needs transformers: pip install 'transformer-spec[hf]'")
    import transformers

    name, revision = _name_and_revision(target)
    source = {"revision": revision, "trust_remote_code": False}
    try:
        config = transformers.AutoConfig.from_pretrained(name, **source)
        if most is not None and (empty := _without_values(config)) is not None:
            size = sum(each.numel() for each in empty.parameters())
            if size > most or (os.path.isdir(name) and not _has_weights(Path(name))):
                return empty
        _require_safetensors(name, source["revision"])
        model, loading = _class_of(config).from_pretrained(
            name, config=config, use_safetensors=True, output_loading_info=True, **source
        )
    except Exception as error:  # the hub, JSON and safetensors each have errors of their own
        reason = str(error).strip().partition("\n")[0]
        raise TargetError(
            f"Cannot load {target}: {reason}\nOnly safetensors are read, and only models whose code is in transformers."
        ) from error
    if missing := sorted(loading["missing_keys"]):  # transformers has filled them at random
        raise TargetError(f"Cannot load {target}: it lacks {len(missing)} of its weights, such as {missing[0]}.")
    if extra := _of_no_other_head(model, loading["unexpected_keys"]):
        has = f"{type(model).__name__} has no place for {len(extra)} of its weights"
        raise TargetError(f"Cannot load {target}: {has}, such as {extra[0]}.")
    module: nn.Module = model.eval()
    return module


def folder_of(target: str) -> Path:
    """Once it has been loaded."""
    from transformers.utils import cached_file

    name, revision = _name_and_revision(target)
    return Path(str(cached_file(name, "config.json", revision=revision))).parent


def _name_and_revision(target: str) -> tuple[str, str]:
    path = target.removeprefix(PREFIX)
    name, _, revision = (path, "", "") if os.path.isdir(path) else path.partition("@")
    return name, revision or "main"


def _without_values(config: Any) -> "nn.Module | None":
    """None if it cannot be built so. Loading it then works, or says why not."""
    import torch

    with contextlib.suppress(Exception), torch.device("meta"):
        kind = _class_of(config)
        return cast("nn.Module", getattr(kind, "from_config", kind)(copy.deepcopy(config)))
    return None


def _of_no_other_head(model: Any, names: Collection[str]) -> list[str]:
    """A checkpoint may also hold the heads that its architecture has for other tasks, as BERT's do."""
    import torch

    def plain(name: str) -> str:
        return name.removeprefix(f"{model.base_model_prefix}.")

    known: set[str] = set()
    for kind in vars(sys.modules[type(model).__module__]).values() if names else ():
        if isinstance(kind, type) and getattr(kind, "config_class", None) is type(model.config):
            with contextlib.suppress(Exception), torch.device("meta"):  # some need another configuration
                known |= set(map(plain, kind(copy.deepcopy(model.config)).state_dict()))
    return sorted(name for name in names if plain(name) not in known)


def _require_safetensors(name: str, revision: object) -> None:
    """Told to use safetensors that are absent, transformers asks a service to open a request in that repository."""
    from transformers.utils import cached_file

    for file in "model.safetensors", "model.safetensors.index.json":
        with contextlib.suppress(OSError):
            if cached_file(name, file, revision=revision):
                return
    raise TargetError("No model.safetensors was found in it.")


def _class_of(config: Any) -> Any:
    """The class that was saved, so that the model keeps its head."""
    import transformers

    if not config.architectures:
        return transformers.AutoModel
    saved = [getattr(transformers, name, None) for name in config.architectures]
    models = [each for each in saved if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)]
    if not models:
        raise TargetError(f"transformers has no architecture {config.architectures[0]}.")
    return models[0]

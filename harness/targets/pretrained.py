"""A model of transformers as a target: `hf:NAME`, or a folder written by `save_pretrained`."""

from importlib.util import find_spec
from os.path import isfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import TargetError

if TYPE_CHECKING:
    from torch import nn

PREFIX = "hf:"
WEIGHTS = "*.safetensors", "pytorch_model*.bin"


def names_one(target: str) -> bool:
    folder = Path(target)
    is_saved = isfile(folder / "config.json") and any(any(folder.glob(pattern)) for pattern in WEIGHTS)
    return target.startswith(PREFIX) or is_saved


def load(target: str) -> "nn.Module":
    """With its own weights, in the dtype in which they are stored. No pickle is read and none of its code is run."""
    if not find_spec("transformers"):
        raise TargetError(f"{target} needs transformers: pip install 'transformer-spec[hf]'")
    import transformers

    name = target.removeprefix(PREFIX)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        model, loading = _class_of(config).from_pretrained(
            name, config=config, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # the hub, JSON and safetensors each have errors of their own
        reason = str(error).strip().partition("\n")[0]
        raise TargetError(
            f"Cannot load {target}: {reason}\nOnly safetensors are read, and only models whose code is in transformers."
        ) from error
    if missing := sorted(loading["missing_keys"]):  # transformers has filled them at random
        raise TargetError(f"Cannot load {target}: it lacks {len(missing)} of its weights, such as {missing[0]}.")
    module: nn.Module = model.eval()
    return module


def _class_of(config: Any) -> Any:
    """The class that was saved, so that the model keeps its head."""
    import transformers

    saved = [getattr(transformers, name, None) for name in config.architectures or []]
    models = [each for each in saved if isinstance(each, type) and issubclass(each, transformers.PreTrainedModel)]
    return models[0] if models else transformers.AutoModel

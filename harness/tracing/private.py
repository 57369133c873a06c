"""Every interface of torch that the harness uses and torch does not promise. tests/tracing/test_private.py has each."""

import sys

from torch import Tensor, nn


def version_of(tensor: Tensor) -> int:
    """It grows with each write in place. A tensor made in inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper that `torch.compile` returns, by the name that its state dict shows."""
    return [name for name, _ in module.named_children()] == ["_orig_mod"]


def compiler_is_loaded() -> bool:
    """Nothing can have been compiled before that, and loading it takes seconds."""
    return "torch._dynamo" in sys.modules

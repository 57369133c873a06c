"""Parameters whose values stay in a file until they are needed, so that memory does not grow with the depth."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

LARGE = 10**6  # entries
AT_HAND = 2  # parameters of one shape; more mean layers that repeat
SOURCE = "transformer_spec_source"


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Meanwhile, large parameters of a shape that repeats are made on the meta device."""
    at_hand = defaultdict[torch.Size, set[Tensor]](set)

    def registered(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if type(parameter) is not nn.Parameter or parameter.is_meta or parameter.numel() < LARGE:
            return None
        alike = at_hand[parameter.shape]
        if parameter in alike or len(alike) < AT_HAND:  # a tied one is registered twice
            alike.add(parameter)
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(registered):  # type: ignore[arg-type]
        yield


def defer(parameter: Tensor, source: Callable[[], Tensor] | None = None) -> None:
    """Without a `source`, its values are to come from `transfer`."""
    _become(parameter, parameter.detach().to("meta"))
    setattr(parameter, SOURCE, source)


def is_deferred(parameter: Tensor) -> bool:
    return parameter.is_meta and hasattr(parameter, SOURCE)


def values_of(parameter: Tensor) -> Tensor:
    if not is_deferred(parameter):
        return parameter.detach()
    source = getattr(parameter, SOURCE)
    values: Tensor = source().to(parameter.dtype) if source else torch.zeros_like(parameter, device="cpu")
    return values


def fetch(parameters: Iterable[Tensor]) -> None:
    for parameter in filter(is_deferred, parameters):
        _become(parameter, values_of(parameter))


def _become(parameter: Tensor, values: Tensor) -> None:
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))

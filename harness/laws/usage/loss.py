"""Find a module's loss, and call it with chosen labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from torch import Tensor

from ...calling.convention import SEQUENCE_FIRST, UNBATCHED, Convention
from ...core.case import Case
from ...core.causes import Cause, Finding
from ...tracing.ops import defined_at, leaves
from . import names
from .passes import NotOffered, Passes, invoked

NO_MASKS: Mapping[str, Tensor] = MappingProxyType({})
FLAG = names.pattern(r"^(return|compute|with|calc\w*)_loss$")


@dataclass(frozen=True)
class Loss:
    passes: Passes
    convention: Convention
    argument: str | None  # that takes the labels; without one they are the input's own ids
    flags: tuple[str, ...] = ()

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*filter(None, [self.argument]), *self.flags)

    def __call__(
        self, case: Case, labels: Tensor, masks: Mapping[str, Tensor] = NO_MASKS, gradients: bool = False
    ) -> Tensor:
        """The loss, whether it is returned or left in an attribute."""
        self.passes.borrowed.reset()
        before = dict(vars(self.passes.borrowed.module))
        _, result = self.called(case, labels, masks, gradients)
        kept = {
            name: value for name, value in vars(self.passes.borrowed.module).items() if value is not before.get(name)
        }
        found = [*_scalars(result), *_scalars({name: value for name, value in kept.items() if "loss" in name})]
        if not found and all(each.ndim > 2 for each in leaves(result)):
            raise NotOffered("it returns no loss")
        if not found:
            raise TypeError("it returns no single number")
        return found[0].reshape(())

    def called(
        self, case: Case, labels: Tensor, masks: Mapping[str, Tensor] = NO_MASKS, gradients: bool = False
    ) -> tuple[Tensor, Any]:
        values: dict[str, Any] = dict.fromkeys(self.flags, True)
        for name, tensor in {**masks, **({self.argument: labels} if self.argument else {})}.items():
            layouts = {SEQUENCE_FIRST: tensor.T, UNBATCHED: tensor[0]}
            values[name] = layouts.get(self.convention.layout, tensor).contiguous().clone()
        return invoked(self.convention, case, values, gradients)

    def without_target(self) -> "Loss | None":
        """An encoder-decoder may make the decoder's input from the labels."""
        name = next(name for name, stream in self.convention.streams.items() if stream == "x")
        if "memory" not in self.convention.widths or self.convention.is_required(name) or not self.argument:
            return None
        arguments = {each: source for each, source in self.convention.arguments.items() if each != name}
        return replace(self, convention=replace(self.convention, arguments=arguments))

    def fault(self, cause: Cause, evidence: str, detail: str = "") -> Finding:
        return cause.seen(detail, evidence, [defined_at(self.passes.borrowed.module)])


def find_loss(passes: Passes) -> Loss | None:
    if passes.wrapper:
        return Loss(passes, passes.wrapper, None)
    direct = passes.direct
    free = [name for name in direct.parameters if name not in direct.streams and name not in direct.channels]
    flags = tuple(filter(FLAG, free))
    labels = sorted(filter(names.LABELS, free), key=len)
    return Loss(passes, direct, [*labels, None][0], flags) if labels or flags else None


def _scalars(result: Any) -> Iterator[Tensor]:
    if isinstance(result, Mapping) and "loss" in result:
        result = result["loss"]
    yield from (tensor for tensor in leaves(getattr(result, "loss", result)) if tensor.numel() == 1)

"""Copies of a module's tensors on the CPU, which share memory wherever the originals do."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .interceptor import Interceptor, Op
from .private import version_of
from .state import Container, exchange, snapshot


def wide(tensor: Tensor) -> torch.dtype:
    if tensor.is_complex():
        return torch.complex128
    return torch.float64 if tensor.is_floating_point() else tensor.dtype


def copies_of(tensors: Iterable[Tensor], dtype_of: Callable[[Tensor], torch.dtype] = wide) -> dict[int, Tensor]:
    """By the id of each original."""
    copies = {}
    for group in _overlapping(tensors):
        first = group[0]
        if len(group) == 1:
            copies[id(first)] = _copy(first, dtype_of(first))
            continue
        start = first.storage_offset()
        span = first.detach().as_strided([max(map(_end, group)) - start], [1], start)
        memory = _copy(span, dtype_of(first))
        for each in group:
            copies[id(each)] = memory.as_strided(each.shape, each.stride(), each.storage_offset() - start)
    return copies


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Move first, cast second: from MPS, doing both at once can silently copy nothing (pytorch/pytorch#197715)."""
    return tensor.detach().cpu().to(dtype, copy=True)


def _overlapping(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Groups whose stretches of memory overlap, each in the order of its addresses."""
    by_storage: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel():
            by_storage[tensor.device, tensor.untyped_storage().data_ptr(), tensor.dtype, tensor.is_conj()].append(
                tensor
            )
        else:
            yield [tensor]
    for sharing in by_storage.values():
        group: list[Tensor] = []
        for tensor in sorted(sharing, key=Tensor.storage_offset):
            if group and tensor.storage_offset() >= max(map(_end, group)):
                yield group
                group = []
            group.append(tensor)
        yield group


def _end(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1


@dataclass
class Attributes:
    """A borrowed module's attributes, with copies in place of its buffers and plain tensors."""

    containers: list[Container]
    originals: dict[Tensor, Tensor] = field(default_factory=dict)  # by copy
    versions: list[int] = field(default_factory=list)  # of the copies, when they were new
    vectors: dict[Tensor, Tensor] = field(default_factory=dict)  # their values: a batch norm's writes are not counted
    weights: set[Tensor] = field(default_factory=set)  # buffers that we write ourselves, and that stay as written
    restore: Callable[[], None] = lambda: None

    def keep(self) -> None:
        self.versions = [*map(version_of, self.originals)]
        self.vectors = {each: each.clone() for each in self.originals if each.ndim == 1 and each.is_floating_point()}
        self.restore = snapshot(self.containers)

    def reset(self) -> None:
        self.restore()
        written = [
            each for each, version in zip(self.originals, self.versions, strict=True) if version_of(each) != version
        ]
        moved = (each for each, then in self.vectors.items() if each not in self.weights and not each.equal(then))
        written = [*dict.fromkeys([*written, *moved])]
        if written:  # they are replaced and not written back, since earlier passes may still hold them
            stale = {id(each): self.originals.pop(each) for each in written}
            with torch.inference_mode(False):
                fresh = copies_of(stale.values())
            exchange(self.containers, {key: fresh[id(original)] for key, original in stale.items()})
            self.originals |= {fresh[id(original)]: original for original in stale.values()}
            self.keep()


class OnCpu(Interceptor):
    """Keeps a pass on the CPU, whatever device the code asks for. Its casts are honoured."""

    def answer(self, op: Op) -> Any:
        if op.name == "cuda":
            return op.args[0]
        if op.name == "to":
            op.args = tuple("cpu" if isinstance(each, str | torch.device) else each for each in op.args)
        if "device" in op.kwargs:
            op.kwargs = op.kwargs | {"device": "cpu"}
        return op.run()

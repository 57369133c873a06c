"""Note the queries, keys, values and weights of each attention in a pass, whatever the layers around it are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.case import future
from ...core.causes import Place
from ...tracing.ops import here, name_of

Counted = tuple[range, Place]  # an `arange` or a slice, which may be where positions come from


@dataclass(frozen=True)
class Attended:
    """The batch and the heads count as features, so that every layout looks the same."""

    queries: Tensor  # [query, features]
    keys: Tensor  # [key, features]
    values: Tensor | None  # [key, features]
    weights: Tensor  # [batch x heads, query, key]
    place: Place
    counted: Sequence[Counted] = ()  # since the attention before

    @property
    def seen(self) -> Tensor:
        return self.weights.nan_to_num().amax(0) > 0


class Listener(TorchFunctionMode):
    def __init__(self, paths: Mapping[int, str]) -> None:
        super().__init__()
        self.paths = paths
        self.heard: list[Attended] = []
        self.failed = False  # whether torch itself raised
        self._products: list[tuple[Tensor, Tensor]] = []  # since the last attention, each as a @ b
        self._counted: list[Counted] = []

    def take(self) -> list[Attended]:
        heard, self.heard = self.heard, []
        return heard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **kwargs or {})
        except RuntimeError:
            self.failed = True
            raise
        op = name_of(func)
        if op == "scaled_dot_product_attention":
            self._note(*_fused(*args, **kwargs or {}))
        elif op == "softmax" and result.ndim > 1:
            self._softmax(result)
        elif op in ("matmul", "baddbmm", "einsum") and (factors := _factors(op, args, kwargs or {})):
            self._product(*factors)
        elif op in ("arange", "getitem"):
            self._counted += [(each, here(self.paths)) for each in _ranges(op, args, result)]
        return result

    def _note(self, queries: Tensor, keys: Tensor, values: Tensor | None, weights: Tensor) -> None:
        weights = weights.reshape(-1, *weights.shape[-2:]).clone()
        kept = None if values is None else _rows(values)
        self.heard.append(Attended(_rows(queries), _rows(keys), kept, weights, here(self.paths), self._counted))
        self._products, self._counted = [], []

    def _softmax(self, weights: Tensor) -> None:
        for a, b in self._products:
            if a.shape[-2] == weights.shape[-2] and weights.shape[-1] - b.shape[-1] in (0, 1):  # one more is a sink
                self._note(a, b.mT, None, weights[..., : b.shape[-1]])
                return

    def _product(self, a: Tensor, b: Tensor) -> None:
        last = self.heard[-1] if self.heard else None
        if last and last.values is None and a.shape[-1] == len(last.keys):
            self.heard[-1] = replace(last, values=_rows(b))
        else:
            self._products.append((a, b))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.movedim(-2, 0).flatten(1).clone()


def _ranges(op: str, args: tuple[Any, ...], result: Tensor) -> list[range]:
    if op == "arange":
        return [range(int(first), int(first) + len(result)) for first in result[:1]]
    slices = [each for each in (args[1] if isinstance(args[1], tuple) else args[1:]) if isinstance(each, slice)]
    return [range(int(each.start or 0), int(each.stop)) for each in slices if each.stop is not None]


def _factors(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The two operands of a product between activations, turned so that it is a @ b."""
    tensors = [each for each in [*args, *kwargs.values()] if isinstance(each, Tensor)][-2:]
    if len(tensors) < 2 or any(each.ndim < 2 or each.requires_grad for each in tensors):
        return None
    if op != "einsum":
        return tensors[0], tensors[1]
    inputs, _, output = str(args[0]).replace(" ", "").replace("...", "").partition("->")
    left, _, right = inputs.partition(",")
    summed = [letter for letter in left if letter in right and letter not in output]
    rows, columns = [each for each in left if each not in right], [each for each in right if each not in left]
    if not (len(summed) == 1 and rows and columns) or "," in right:
        return None
    a = tensors[0].movedim((left.index(rows[-1]) - len(left), left.index(summed[0]) - len(left)), (-2, -1))
    b = tensors[1].movedim((right.index(summed[0]) - len(right), right.index(columns[-1]) - len(right)), (-2, -1))
    return a, b


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weights that `scaled_dot_product_attention` does not return."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(future(*scores.shape[-2:]), -torch.inf)
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.masked_fill(~attn_mask, -torch.inf)
    return query, key, value, scores.softmax(-1)

"""Note the queries, keys, values and weights of each attention in a pass, whatever the layers around it are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...core.causes import Place
from ...tracing.interceptor import Interceptor, Op
from ...tracing.ops import here
from ...tracing.spelling import weighed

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


class Listener(Interceptor):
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

    def answer(self, op: Op) -> Any:
        try:
            result = op.run()
        except RuntimeError:
            self.failed = True
            raise
        if op.name == "scaled_dot_product_attention":
            self._note(*weighed(*op.args, **op.kwargs))
        elif op.name == "softmax" and result.ndim > 1:
            self._softmax(result)
        elif op.name in ("matmul", "baddbmm", "einsum") and (factors := _factors(op.name, op.args, op.kwargs)):
            self._product(*factors)
        elif op.name in ("arange", "getitem"):
            self._counted += [(each, here(self.paths)) for each in _ranges(op.name, op.args, result)]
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

"""An attention function as a black box: a problem goes in, in its own layout and dtype, and torch gives the answer."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.compare import difference
from ..tracing.ops import invoke_users_code

# b is the batch, h the heads, l the positions and d the features. Axes that are written together are folded.
LAYOUTS = "b h l d", "b l h d", "bh l d", "bl h d", "l d"
MASKS = [(axes, code) for axes in ("b h q k", "b 1 q k", "q k", "b k") for code in ("attend", "blocked", "added")]
MARGIN = 1 << 15  # entries of NaN on either side of an input, so that a read past its end shows and does no harm


@dataclass(frozen=True)
class Problem:
    """Its tensors are [batch, head, position, feature], in float64."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    window: int | None = None
    scale: float | None = None
    mask: Tensor | None = None  # [batch, key], True where a key may be seen
    bias: Tensor | None = None  # [1, key], added to the scores by a mask that is additive
    documents: tuple[int, ...] = ()  # their lengths, in a batch of one row
    is_view: bool = False  # whether the tensors lie in memory in another order

    @classmethod
    def of(cls, queries: int, keys: int = 0, width: int = 16, batch: int = 1, heads: int = 1, **rest: Any) -> "Problem":
        """Its scores are large enough that a plain mean of the values is far off."""
        generator, key_heads = torch.Generator().manual_seed(queries), rest.pop("key_heads", heads)
        shapes = (heads, queries), *[(key_heads, keys or queries)] * 2
        q, k, v = (torch.randn(batch, *each, width, generator=generator, dtype=torch.float64) for each in shapes)
        return cls(2 * q, k, v, **rest)


@dataclass(frozen=True)
class Meaning:
    """What a function means where torch's own arguments leave a choice."""

    is_causal: bool = False  # whatever it is told
    scale: tuple[float, float] = 1, -0.5  # a factor, and the power of the width
    from_the_end: bool = False  # whether the last query stands at the last key
    reach: int = -1  # a window of w shows the keys up to a distance of w + reach
    is_one_sided: bool = False  # whether a window hides only earlier keys
    own_window: int | None = None
    mask: tuple[str, str] = MASKS[0]


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    signature: inspect.Signature
    roles: Mapping[str, str]  # by argument: causal, window, scale, mask, starts, longest, tile or dropout
    layout: str = LAYOUTS[0]
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    is_numpy: bool = False
    width: int = 16
    meaning: Meaning = Meaning()

    def takes(self, role: str) -> bool:
        return role in self.roles.values()

    def meant(self, **changes: Any) -> "Kernel":
        return replace(self, meaning=replace(self.meaning, **changes))

    def inputs(self, problem: Problem) -> list[Tensor]:
        """In its own layout and dtype."""
        laid = (laid_out(each, self.layout).to(self.device, self.dtype) for each in (problem.q, problem.k, problem.v))
        return [_among_nans(each, problem.is_view) for each in laid]

    def __call__(self, problem: Problem, inputs: list[Tensor] | None = None) -> Tensor:
        """As [batch, head, position, feature]."""
        inputs = inputs or self.inputs(problem)
        if self.layout == "l d":
            output = torch.stack([self.results(problem, list(each))[0] for each in zip(*inputs, strict=True)])
        else:
            output = self.results(problem, inputs)[0]
        return canonical(output, self.layout, *problem.q.shape[:2])

    def results(self, problem: Problem, inputs: list[Tensor]) -> list[Tensor]:
        """Of one call, as it returns them. The output comes first."""
        values: dict[str, Any] = dict(zip(qkv_in(self.signature), inputs, strict=True))
        values |= {name: self._value(name, role, problem) for name, role in self.roles.items()}
        if self.is_numpy:
            values = {
                name: each.detach().numpy() if isinstance(each, Tensor) else each for name, each in values.items()
            }
        bound = inspect.BoundArguments(self.signature, values)
        bound.apply_defaults()
        result = invoke_users_code(self.function, *bound.args, **bound.kwargs)
        first, *others = result if isinstance(result, tuple | list) else [result]
        if (output := torch.as_tensor(first)).shape != (*inputs[0].shape[:-1], inputs[2].size(-1)):
            raise ValueError(f"its result has the shape {list(output.shape)}, and its queries {list(inputs[0].shape)}")
        return [output, *(torch.as_tensor(each) for each in others if hasattr(each, "__array__"))]

    def _value(self, name: str, role: str, problem: Problem) -> Any:
        default = self.signature.parameters[name].default
        is_required, (batch, _, length, width) = default is inspect.Parameter.empty, problem.q.shape
        lengths = problem.documents or (length,) * batch
        if role == "window" and problem.window:
            return (problem.window,) * 2 if isinstance(default, tuple) else problem.window
        if role == "window" and (is_required or (type(default) is int and default > 0)):
            return 1 << 20
        if role == "scale" and (problem.scale or is_required or type(default) is float):
            return problem.scale or width**-0.5
        if role == "mask" and problem.mask is not None:
            return self._mask(problem, problem.mask)
        if role == "starts" and (problem.documents or self.layout == "bl h d"):
            return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)
        usual = {"causal": problem.causal, "longest": max(lengths), "dropout": 0.0}
        return usual.get(role, default if not is_required else 16 if role == "tile" else None)

    def _mask(self, problem: Problem, seen: Tensor) -> Tensor:
        axes, code = self.meaning.mask
        whole = seen[:, None, None].expand(*problem.q.shape[:3], -1)
        seen = {"b h q k": whole, "b 1 q k": whole[:, :1], "q k": whole[0, 0], "b k": seen}[axes]
        added = torch.zeros(seen.shape, dtype=self.dtype).masked_fill(~seen, -torch.inf)
        added = added if problem.bias is None else added + problem.bias[0].to(self.dtype)
        return {"attend": seen, "blocked": ~seen, "added": added}[code].contiguous().to(self.device)

    def rounded(self, problem: Problem) -> list[Tensor]:
        return [each.to(self.dtype).double() for each in (problem.q, problem.k, problem.v)]

    def expected(self, problem: Problem, inputs: list[Tensor] | None = None) -> Tensor:
        q, k, v = inputs or self.rounded(problem)
        seen, scale = visible(problem, self.meaning), scale_of(problem, self.meaning)
        mask = seen if problem.bias is None else torch.where(seen, problem.bias[0], -torch.inf)
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.size(1) != k.size(1))

    def scores(self, problem: Problem, dtype: torch.dtype = torch.float64) -> Tensor:
        """Of plain attention in that dtype, scaled and masked."""
        q, k = problem.q.to(dtype), _for_each_head(problem.k.to(dtype), problem)
        scores = q @ k.mT * scale_of(problem, self.meaning)
        scores = scores if problem.bias is None else scores + problem.bias[0].to(dtype)
        return scores.masked_fill(~visible(problem, self.meaning), -torch.inf)

    def tolerance(self, problem: Problem) -> float:
        """Some times the error of plain attention in its dtype. Few kernels compute in more than float32."""
        dtype = torch.float32 if self.dtype == torch.float64 else self.dtype
        plain = self.scores(problem, dtype).softmax(-1) @ _for_each_head(problem.v.to(dtype), problem)
        least = 5e-3 if self.device != "cpu" else 5e-5  # a GPU may multiply float32 with 10 bits
        return 4 * difference(plain, self.expected(problem)) + max(8 * torch.finfo(dtype).eps, least)

    def error(self, problem: Problem) -> float:
        """Zero if it is within rounding."""
        gap = difference(self(problem).cpu(), self.expected(problem))
        return gap if gap > 5e-5 and gap > self.tolerance(problem) else 0.0


def qkv_in(signature: inspect.Signature) -> list[str]:
    """The names of its queries, keys and values, if they are its first three arguments in any order."""
    by_initial = {name.lower().lstrip("x_")[:1]: name for name in [*signature.parameters][:3]}
    return [by_initial[each] for each in "qkv"] if by_initial.keys() == {*"qkv"} else []


def _for_each_head(x: Tensor, problem: Problem) -> Tensor:
    return x.repeat_interleave(problem.q.size(1) // x.size(1), 1)


def scale_of(problem: Problem, meaning: Meaning) -> float:
    return float(problem.scale or meaning.scale[0] * problem.q.size(-1) ** meaning.scale[1])


def visible(problem: Problem, meaning: Meaning) -> Tensor:
    """It broadcasts to [batch, head, query, key]."""
    queries, keys = problem.q.size(2), problem.k.size(2)
    back = torch.arange(queries)[:, None] + (keys - queries) * meaning.from_the_end - torch.arange(keys)
    seen = (back >= 0) | (not (problem.causal or meaning.is_causal))
    if window := problem.window or meaning.own_window:
        seen = seen & ((back if meaning.is_one_sided else back.abs()) <= window + meaning.reach)
    if problem.documents:
        document = torch.arange(len(problem.documents)).repeat_interleave(torch.tensor(problem.documents))
        seen = seen & (document[:, None] == document)
    return seen if problem.mask is None else seen & problem.mask[:, None, None]


def laid_out(x: Tensor, layout: str) -> Tensor:
    x = x.transpose(1, 2) if layout in ("b l h d", "bl h d") else x
    return x if layout.count(" ") == 3 else x.flatten(0, 1)


def canonical(x: Tensor, layout: str, batch: int, heads: int) -> Tensor:
    x = x if layout.count(" ") == 3 else x.unflatten(0, (batch, -1) if layout == "bl h d" else (batch, heads))
    return x.transpose(1, 2) if layout in ("b l h d", "bl h d") else x


def _among_nans(x: Tensor, is_view: bool) -> Tensor:
    """A view has its two axes before the features exchanged in memory, as heads that were split off have."""
    stored = x.transpose(-2, -3) if is_view else x
    memory = x.new_full((x.numel() + 2 * MARGIN,), torch.nan)
    placed = memory[MARGIN:-MARGIN].view(stored.shape).copy_(stored).detach()
    return placed.transpose(-2, -3).detach() if is_view else placed

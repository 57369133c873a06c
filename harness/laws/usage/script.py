"""Script a model's logits, so that its generation loop can be judged exactly, with no statistics.

The head's output is replaced by a hash of itself. The hash depends on nothing else, so the loop and the full pass see
the same scripted model. It varies the tokens, which random weights would repeat, and a small error changes them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...core.case import Case
from ...core.clause import NotRun
from ...tracing.interceptor import Interceptor, Op
from ...tracing.ops import leaves
from .passes import Passes

PRODUCTS = ("linear", "matmul", "addmm", "einsum")
GAP = 30.0  # between logits, so that the lower one is never drawn
PASS_LIMIT = 150  # a loop that makes as many torch calls as this many passes is cut off


class CutOff(BaseException):
    """Not an `Exception`, so that a loop's own handlers let it through."""


@dataclass(frozen=True)
class Head:
    weight: int | None  # the address of its storage; None if the weight is computed
    width: int
    words: int  # in the output, which may be cut from a wider product
    calls: int  # of torch, in one pass

    def made(self, op: Op, result: Any) -> bool:
        is_product = op.name in PRODUCTS and result.shape[-1:] == (self.width,)
        return is_product and self.weight in (None, *map(_address, leaves(op.args)))


@dataclass(frozen=True)
class Script:
    words: tuple[int, ...]  # the only ids that are ever likely
    spread: float = 0.0  # of the words' logits; with none, one word is certain, so that any sampler is greedy
    ends: tuple[int, ...] = ()  # words in whose place the end token is predicted
    end: int = 0

    def __call__(self, logits: Tensor) -> Tensor:
        words, width = list(self.words), logits.shape[-1]
        hashed = (logits[..., words] * 50 % 2 - 1).abs()  # continuous, so that rounding changes nothing
        likeliest = hashed == hashed.amax(-1, keepdim=True)
        scripted = (-GAP - torch.arange(width) / width).to(logits).expand_as(logits).clone()
        scripted[..., words] = self.spread * (hashed**3 - 0.5) if self.spread else hashed + GAP * likeliest
        if self.ends:
            scripted[..., self.end] = scripted[..., list(self.ends)].amax(-1)
            scripted[..., list(self.ends)] = -GAP
        return scripted


class Scripted(Interceptor):
    """Applies a script, notes each distribution that is drawn from, and takes the entry of a given rank from it."""

    def __init__(
        self, head: Head, script: Script | None, rank: int = 0, after_pass: Callable[[], object] = lambda: None
    ) -> None:
        super().__init__()
        self.head, self.script, self.rank, self.after_pass = head, script, rank, after_pass
        self.draws: list[Tensor] = []
        self.passes = self.calls = 0
        self._racing = False  # whether noise was drawn for an argmax, which is how compiled code samples

    def answer(self, op: Op) -> Any:
        self.calls += 1
        if self.calls > PASS_LIMIT * (self.head.calls + 100):
            raise CutOff
        result = op.run()
        if op.name == "exponential":
            self._racing = True
            return result.fill_(1)
        if op.name == "multinomial" or (op.name == "argmax" and self._racing):
            return self._draw(next(leaves((op.args, op.kwargs))), result, op.name == "argmax")
        if not self.head.made(op, result):
            return result
        self.passes += 1
        self.after_pass()
        return self.script(result) if self.script else result

    def has_run_away(self, case: Case, limit: int) -> bool:
        """Row by row, a loop that keeps its limit would have made fewer passes."""
        return self.passes > len(case.x) * (limit + case.sizes.length + 1)

    def _draw(self, weights: Tensor, drawn: Tensor, is_race: bool) -> Tensor:
        self._racing = False
        rows = weights.reshape(-1, weights.shape[-1])
        rows = rows.softmax(-1) if is_race and (rows < 0).any() else rows / rows.sum(-1, keepdim=True)
        self.draws.append(rows)
        if drawn.numel() != len(rows):
            return drawn
        rank = ((rows > 1e-9).sum(-1, keepdim=True) - 1).clamp(0, self.rank)
        return rows.argsort(dim=-1, descending=True).gather(1, rank).view_as(drawn)


class _Products(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.found: list[tuple[int, list[Tensor]]] = []  # each product's width and operands

    def answer(self, op: Op) -> Any:
        self.calls += 1
        result = op.run()
        if op.name in PRODUCTS and result.ndim:
            self.found.append((result.shape[-1], list(leaves(op.args))))
        return result


def find_head(passes: Passes) -> Head:
    """The last product that is as wide as the output."""
    with _Products() as products:
        width = passes.full(passes.case(2)).shape[-1]
    wide_enough = [(size, operands) for size, operands in products.found if size >= width]
    if not wide_enough:
        raise NotRun("no product gives its logits, so they cannot be scripted")
    size, operands = wide_enough[-1]
    owned = {_address(parameter) for parameter in passes.borrowed.parameters}
    weights = [_address(each) for each in operands if each.ndim == 2 and _address(each) in owned]
    if not weights and sum(size == each for each, _ in products.found) > 1:
        raise NotRun("its head cannot be told from its other products, so its logits cannot be scripted")
    return Head([*weights, None][0], size, width, products.calls)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

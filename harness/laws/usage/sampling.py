"""The distribution that a loop draws its first token from, and what can be wrong with it."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...core.causes import Cause
from ...core.clause import NotRun
from ...tracing.ops import REFUSALS
from .generation import Generation
from .loop import Loop, Option
from .passes import same
from .script import Scripted

DEFINED = "It should draw from softmax(logits / temperature)"

NOT_SOFTMAX = Cause(
    "sampling.not-softmax",
    "Tokens are drawn from {something else than the softmax of the logits}.",
    f"{DEFINED}.",
    "Apply softmax to the logits exactly once, over the vocabulary.",
)
TEMPERATURE = Cause(
    "sampling.temperature",
    "The temperature {does not give the distribution that it defines}.",
    f"{DEFINED}.",
    "Divide the logits by the temperature once, before the softmax.",
)
NOT_GREEDY = Cause(
    "sampling.when-greedy",
    "Asked for greedy generation, it still draws from the whole distribution.",
    "It should take the likeliest token.",
    "Take the argmax on that branch.",
)
TOP_K = Cause(
    "sampling.top-k",
    "Top-k {does not keep exactly the k likeliest tokens}.",
    "It should keep each row's k likeliest tokens, in their proportions, and no others.",
    "Set the logits below each row's k-th largest to -inf, before the softmax.",
)
TOP_P = Cause(
    "sampling.top-p",
    "Top-p {does not keep exactly the nucleus}.",
    "It should keep the fewest likeliest tokens of each row whose probability reaches p.",
    "Sort downwards, and drop a token only if those before it already reach p: `cumsum - probability >= p`.",
)
MIN_P = Cause(
    "sampling.min-p",
    "Min-p {does not keep exactly the tokens that are likely enough}.",
    "It should keep the tokens whose probability is at least p times the largest.",
    "Drop those with `probability < p * probability.max(-1, keepdim=True)`.",
)
UNSORTED = Cause(
    "sampling.index-not-mapped",
    "The token that is appended is not the one that was drawn.",
    "A draw among sorted or selected tokens is an index into them.",
    "Map it back to a token id: `indices.gather(-1, drawn)`.",
    explains=("generation.not-greedy",),
)
REPETITION = Cause(
    "sampling.repetition-penalty",
    "The repetition penalty {makes a repeated token likelier, where its logit is negative}.",
    "It should lower the logit of every token that has occurred.",
    "Divide positive logits by the penalty, and multiply negative ones.",
)


@dataclass(frozen=True)
class Drawn:
    """The loop's first draw."""

    generation: Generation
    logits: Tensor  # [row, word], from the full pass
    shares: Tensor  # of the draw, in descending order
    tokens: list[int]  # what it appended, when each row's second likeliest entry was drawn
    greedy: Mapping[Option, Any] = field(default_factory=dict)  # the options under which it should not sample

    def follows(self, logits: Tensor) -> bool:
        return same(self.shares, _descending(logits.softmax(-1), self.shares.shape[1]))

    @property
    def loop(self) -> Loop:
        return self.generation.loop

    def row_by_row(self) -> "Drawn":
        generation = self.generation.row_by_row()
        return replace(_drawn(generation, generation.logits(generation.case()), {}), greedy=self.greedy)

    def again(self, options: Mapping[Option, Any]) -> "Drawn":
        return _drawn(self.generation, self.logits, options)

    def beside(self, logits: Tensor) -> str:
        """In the row where it is furthest from their softmax."""
        due = _descending(logits.softmax(-1), self.shares.shape[1])
        row = int((self.shares - due).abs().amax(1).argmax())
        return f"the largest shares are {_shown(self.shares[row])}, not {_shown(due[row])}."


def _drawn(generation: Generation, logits: Tensor, options: Mapping[Option, Any]) -> Drawn:
    generation.passes.borrowed.reset()
    with Scripted(generation.head, generation.script, rank=1) as scripted:
        rows = generation.loop(generation.case(), 2, options)
    if not scripted.draws:
        raise NotRun("it draws nothing through `multinomial`")
    count = min(len(scripted.draws[0]), len(rows))  # it may draw for one row at a time
    shares = _descending(scripted.draws[0], logits.shape[1])
    return Drawn(generation, logits[:count], shares, [row[0] for row in rows[:count]])


def plain_draw(generation: Generation) -> Drawn:
    """With every filter off. Loops differ in whether None does that, or a value that keeps everything."""
    generation = generation.with_script(spread=3)
    logits = generation.logits(generation.case())
    off: list[dict[Option, Any]] = [{}, {Option.TOP_K: None}, {Option.TOP_P: None}]
    off += [{Option.TOP_P: 1.0}, {Option.TOP_K: logits.shape[1]}]
    draws = []
    for options in (each for each in off if each.keys() <= generation.loop.options.keys()):
        loop = replace(generation.loop, given={Option.SAMPLE: True, Option.GREEDY: False, **options})
        with contextlib.suppress(*REFUSALS):
            draws.append(draw := _drawn(replace(generation, loop=loop), logits, {}))
            if draw.follows(draw.logits) or draw.follows(draw.logits.softmax(-1)):
                return replace(draw, greedy=generation.loop.given)
    raise NotRun("it draws from a distribution of its own" if draws else "no draw through `multinomial` was seen")


def _descending(shares: Tensor, width: int) -> Tensor:
    ordered = shares.sort(dim=-1, descending=True).values
    return torch.nn.functional.pad(ordered, (0, width - ordered.shape[1]))


def _shown(shares: Tensor) -> list[float]:
    return [round(share, 3) for share in shares[:8].tolist() if share > 5e-4]

"""Temperature, top-k, top-p and the repetition penalty give exactly the distribution that they define."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...core.causes import Cause
from ...core.clause import NotRun
from ...core.usage import Rule, Trial
from ...tracing.ops import REFUSALS
from .generation import Generation
from .loop import Option
from .passes import same
from .script import Scripted

HEAT, K, PENALTY = 0.7, 3, 1.5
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

    def follows(self, logits: Tensor) -> bool:
        return same(self.shares, _descending(logits.softmax(-1), self.shares.shape[1]))

    def of(self, generation: Generation) -> "Drawn":
        return self if generation is self.generation else _drawn(generation, generation.logits(generation.case()), {})

    def again(self, options: Mapping[Option, Any]) -> "Drawn":
        return _drawn(self.generation, self.logits, options)

    def judged(self, logits: Tensor, cause: Cause, setting: str, rivals: Mapping[str, Tensor]) -> Trial:
        expected = _descending(logits.softmax(-1), self.shares.shape[1])
        if not self.follows(logits):
            row = int((self.shares - expected).abs().amax(1).argmax())
            evidence = f"{setting}, the largest shares are {_shown(self.shares[row])}, not {_shown(expected[row])}."
            detail = next((detail for detail, rival in rivals.items() if self.follows(rival)), "")
            return Trial(self.shares, expected, self.generation.fault(cause, evidence, detail))
        order = logits.argsort(dim=-1, descending=True)
        wanted = torch.where(expected[:, 1] > 1e-9, order[:, 1], order[:, 0])
        if self.tokens != wanted.tolist():
            evidence = f"{setting}, the tokens {wanted.tolist()} are drawn, and it appends {self.tokens}."
            return Trial(torch.tensor(self.tokens), wanted, self.generation.fault(UNSORTED, evidence))
        return Trial(self.shares, expected)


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
                return draw
    raise NotRun("it draws from a distribution of its own" if draws else "no draw through `multinomial` was seen")


def softmax(plain: Drawn, greedy: Mapping[Option, Any]) -> Trial:
    """`greedy` holds the options under which it should not sample."""
    rivals = {"a softmax of probabilities": plain.logits.softmax(-1)}
    trial = plain.judged(plain.logits, NOT_SOFTMAX, "with every option neutral", rivals)
    with contextlib.suppress(NotRun):  # no draw is what it should be
        if greedy and not trial.fault and (draw := plain.again(greedy)).follows(plain.logits):
            setting = " and ".join(f"{plain.generation.needs(option)}={value}" for option, value in greedy.items())
            return draw.judged(top_k(plain.logits, 1), NOT_GREEDY, f"with {setting}", {})
    return trial


def temperature(plain: Drawn) -> Trial:
    name, logits = plain.generation.needs(Option.TEMPERATURE), plain.logits
    rivals = {
        "has no effect": logits,
        "multiplies the logits": logits * HEAT,
        "is applied twice": logits / HEAT**2,
        "is applied to probabilities": logits.softmax(-1) / HEAT,
    }
    trial = plain.again({Option.TEMPERATURE: HEAT}).judged(logits / HEAT, TEMPERATURE, f"with {name}={HEAT}", rivals)
    return replace(trial, passed=(name,))


def top_k_trial(plain: Drawn) -> Trial:
    name = plain.generation.needs(Option.TOP_K)
    heat = HEAT if Option.TEMPERATURE in plain.generation.loop.options else 1.0
    draw, logits = plain.again({Option.TOP_K: K, Option.TEMPERATURE: heat}), plain.logits / heat
    if not draw.follows(top_k(logits, K)) and heat != 1 and temperature(plain).fault:
        draw, logits = plain.again({Option.TOP_K: K}), plain.logits
    rivals = {
        "has no effect": logits,
        f"keeps {K - 1} tokens for k = {K}": top_k(logits, K - 1),
        f"keeps {K + 1} tokens for k = {K}": top_k(logits, K + 1),
        "drops the k likeliest tokens": logits.masked_fill(top_k(logits, K).isfinite(), -torch.inf),
        "ignores the temperature": top_k(plain.logits, K),
        "takes a second softmax": top_k(logits.softmax(-1), K),
    }
    return replace(draw.judged(top_k(logits, K), TOP_K, f"with {name}={K}", rivals), passed=(name,))


def top_p_trial(plain: Drawn) -> Trial:
    name, logits = plain.generation.needs(Option.TOP_P), plain.logits
    p = round(float(plain.shares[0, :2].sum() + plain.shares[0, 2] / 2), 3)  # in the first row, the third crosses it
    kept = top_p(logits, p).isfinite().sum(-1, keepdim=True)
    rivals = {
        "has no effect": logits,
        "drops the token that crosses p": top_k(logits, (kept - 1).clamp(min=1)),
        "keeps one token too many": top_k(logits, kept + 1),
        "keeps only the likeliest token": top_k(logits, 1),
        "keeps a share of 1 - p": top_p(logits, 1 - p),
    }
    trial = plain.again({Option.TOP_P: p}).judged(top_p(logits, p), TOP_P, f"with {name}={p}", rivals)
    return replace(trial, passed=(name,))


def min_p_trial(plain: Drawn) -> Trial:
    name, logits = plain.generation.needs(Option.MIN_P), plain.logits
    p = round(float(plain.shares[0, 2:4].mean() / plain.shares[0, 0]), 4)  # in the first row, three are kept
    shares = logits.softmax(-1)
    rivals = {"has no effect": logits, "is not scaled by the largest share": top_k(logits, (shares >= p).sum(-1, True))}
    kept = logits.masked_fill(shares < p * shares.amax(-1, True), -torch.inf)
    return replace(plain.again({Option.MIN_P: p}).judged(kept, MIN_P, f"with {name}={p}", rivals), passed=(name,))


def penalty(plain: Drawn) -> Trial:
    """Only the known slips are blamed, as a penalty may also subtract, or leave the prompt out."""
    generation, rows = plain.generation, len(plain.logits)
    name, case = generation.needs(Option.PENALTY), generation.case()
    with Scripted(generation.head, generation.script):
        logits = generation.passes.full(generation.passes.causal(case))[:rows, -1]
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, case.x[:rows], True)
    divided = torch.where(seen, logits / PENALTY, logits)
    defined = torch.where(seen & (logits < 0), logits * PENALTY, divided)
    draw, rivals = plain.again({Option.PENALTY: PENALTY}), {}
    if draw.follows(logits) and _later_draws(generation, PENALTY) == _later_draws(generation, 1.0):
        rivals = {"has no effect": logits}
    elif not (draw.follows(defined) or draw.follows(divided)):
        raise NotRun("it follows a formula of its own")
    return replace(draw.judged(defined, REPETITION, f"with {name}={PENALTY}", rivals), passed=(name,))


def _later_draws(generation: Generation, penalty: float) -> list[list[list[float]]]:
    """Once it has generated tokens of its own to penalise."""
    generation.passes.borrowed.reset()
    with Scripted(generation.head, generation.script) as scripted:
        generation.loop(generation.case(), 4, {Option.PENALTY: penalty})
    return [each.tolist() for each in scripted.draws]


def top_k(logits: Tensor, k: int | Tensor) -> Tensor:
    rank = logits.argsort(dim=-1, descending=True).argsort(-1)
    return logits.masked_fill(rank >= k, -torch.inf)


def top_p(logits: Tensor, p: float) -> Tensor:
    shares = _descending(logits.softmax(-1), logits.shape[1])
    return top_k(logits, (shares.cumsum(-1) - shares < p).sum(-1, keepdim=True))


def _descending(shares: Tensor, width: int) -> Tensor:
    ordered = shares.sort(dim=-1, descending=True).values
    return torch.nn.functional.pad(ordered, (0, width - ordered.shape[1]))


def _shown(shares: Tensor) -> list[float]:
    return [round(share, 3) for share in shares[:8].tolist() if share > 5e-4]


TRIALS = {
    Rule.TEMPERATURE: temperature,
    Rule.TOP_K: top_k_trial,
    Rule.TOP_P: top_p_trial,
    Rule.MIN_P: min_p_trial,
    Rule.PENALTY: penalty,
}

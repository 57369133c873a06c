"""Each option of sampling gives exactly the distribution that it defines.

`plain` is the loop's first draw with every option neutral, and holds the full pass's logits. The distribution is read
off the call of `multinomial`, so nothing is sampled.
"""

import contextlib
from functools import partial

import torch

from transformer_spec.core.clause import Broken, Need, NotRun, clause
from transformer_spec.laws.usage import sampling as causes
from transformer_spec.laws.usage.loop import Option
from transformer_spec.laws.usage.script import Scripted

law = partial(clause, source="the module's own full pass", needs=[Need.GENERATION], met_in="modern/sampling.py:draw")
HEAT, K, PENALTY = 0.7, 3, 1.5


def hold(draw, logits, cause, setting, slips):
    """The draw is from the softmax of these logits, and its token is the one that is appended.

    `slips` are the logits that known mistakes would give, by their description.
    """
    if not draw.follows(logits):
        slip = next((said for said, wrong in slips.items() if draw.follows(wrong)), "")
        raise Broken(draw.generation.fault(cause, f"{setting}, {draw.beside(logits)}", slip))
    best, second = logits.argsort(dim=-1, descending=True)[:, :2].T
    drawn = torch.where(logits.softmax(-1).gather(1, second[:, None])[:, 0] > 1e-9, second, best).tolist()
    if draw.tokens != drawn:
        evidence = f"{setting}, the tokens {drawn} are drawn, and it appends {draw.tokens}."
        raise Broken(draw.generation.fault(causes.UNSORTED, evidence))


def hold_option(plain, option, value, logits, cause, slips):
    name = plain.generation.needs(option)
    hold(plain.again({option: value}), logits, cause, f"with {name}={value}", slips)
    plain.generation.passes.note("", name)


def top_k(logits, k):
    rank = logits.argsort(dim=-1, descending=True).argsort(-1)
    return logits.masked_fill(rank >= k, -torch.inf)


def top_p(logits, p):
    shares = logits.softmax(-1).sort(descending=True).values
    return top_k(logits, (shares.cumsum(-1) - shares < p).sum(-1, keepdim=True))


@law(
    "sampling.draws-from-the-softmax",
    why="No single sample can show that the distribution is wrong.",
    met_in="modern/model.py:choose",
)
def test_a_token_is_drawn_from_the_softmax(plain):
    """With every option neutral, the token that is appended is drawn from the softmax of the last logits."""
    slips = {"a softmax of probabilities": plain.logits.softmax(-1)}
    hold(plain, plain.logits, causes.NOT_SOFTMAX, "with every option neutral", slips)
    with contextlib.suppress(NotRun):  # no draw is what it should be
        if plain.greedy and (draw := plain.again(plain.greedy)).follows(plain.logits):
            setting = " and ".join(f"{plain.generation.needs(each)}={value}" for each, value in plain.greedy.items())
            hold(draw, top_k(plain.logits, 1), causes.NOT_GREEDY, f"with {setting}", {})


@law(
    "sampling.temperature-divides-logits",
    why="Applied any other way, a lower temperature can make the text more random.",
    formula="p = softmax(logits / temperature)",
    met_in="modern/model.py:choose",
)
def test_temperature_divides_the_logits(plain):
    """Tokens are drawn from the softmax of the logits over the temperature."""
    logits = plain.logits
    slips = {
        "has no effect": logits,
        "multiplies the logits": logits * HEAT,
        "is applied twice": logits / HEAT**2,
        "is applied to probabilities": logits.softmax(-1) / HEAT,
    }
    hold_option(plain, Option.TEMPERATURE, HEAT, logits / HEAT, causes.TEMPERATURE, slips)


@law("sampling.top-k-keeps-k", why="A filter that has no effect lets rare tokens through, and nothing fails.")
def test_top_k_keeps_the_k_likeliest(plain):
    """Top-k draws from each row's k likeliest tokens, in their proportions at the temperature."""
    name = plain.generation.needs(Option.TOP_K)
    heat = HEAT if plain.again({Option.TEMPERATURE: HEAT}).follows(plain.logits / HEAT) else 1.0
    logits = plain.logits / heat
    slips = {
        "has no effect": logits,
        f"keeps {K - 1} tokens for k = {K}": top_k(logits, K - 1),
        f"keeps {K + 1} tokens for k = {K}": top_k(logits, K + 1),
        "drops the k likeliest tokens": logits.masked_fill(top_k(logits, K).isfinite(), -torch.inf),
        "ignores the temperature": top_k(plain.logits, K),
        "takes a second softmax": top_k(logits.softmax(-1), K),
    }
    draw = plain.again({Option.TOP_K: K, Option.TEMPERATURE: heat})
    hold(draw, top_k(logits, K), causes.TOP_K, f"with {name}={K}", slips)
    plain.generation.passes.note("", name)


@law(
    "sampling.top-p-keeps-the-nucleus",
    why="Without the token that crosses p, the nucleus holds less than p and may be empty.",
)
def test_top_p_keeps_the_nucleus(plain):
    """Top-p draws from the fewest likeliest tokens whose probability reaches p, in their proportions."""
    logits = plain.logits
    p = round(float(plain.shares[0, :2].sum() + plain.shares[0, 2] / 2), 3)  # in the first row, the third crosses it
    kept = top_p(logits, p).isfinite().sum(-1, keepdim=True)
    slips = {
        "has no effect": logits,
        "drops the token that crosses p": top_k(logits, (kept - 1).clamp(min=1)),
        "keeps one token too many": top_k(logits, kept + 1),
        "keeps only the likeliest token": top_k(logits, 1),
        "keeps a share of 1 - p": top_p(logits, 1 - p),
    }
    hold_option(plain, Option.TOP_P, p, top_p(logits, p), causes.TOP_P, slips)


@law(
    "sampling.min-p-keeps-the-likely",
    why="A threshold that ignores the largest probability cuts too much where the model is unsure.",
)
def test_min_p_keeps_what_is_likely_enough(plain):
    """Min-p draws from the tokens whose probability is at least p times the largest, in their proportions."""
    logits, shares = plain.logits, plain.logits.softmax(-1)
    p = round(float(plain.shares[0, 2:4].mean() / plain.shares[0, 0]), 4)  # in the first row, three are kept
    kept = logits.masked_fill(shares < p * shares.amax(-1, True), -torch.inf)
    slips = {"has no effect": logits, "is not scaled by the largest share": top_k(logits, (shares >= p).sum(-1, True))}
    hold_option(plain, Option.MIN_P, p, kept, causes.MIN_P, slips)


@law(
    "sampling.penalty-lowers-repeats", why="Dividing a negative logit raises it.", met_in="modern/sampling.py:penalise"
)
def test_a_repetition_penalty_lowers_every_repeat(plain):
    """A repetition penalty makes each token that has occurred less likely.

    Only the known slips are blamed, as a penalty may also subtract, or leave the prompt out.
    """
    loop, rows = plain.generation, len(plain.logits)
    loop.needs(Option.PENALTY)
    with Scripted(loop.head, loop.script):
        logits = loop.passes.full(loop.passes.causal(prompts := loop.case()))[:rows, -1]
    has_occurred = torch.zeros_like(logits, dtype=torch.bool).scatter(1, prompts.x[:rows], True)
    divided = torch.where(has_occurred, logits / PENALTY, logits)
    lowered = torch.where(has_occurred & (logits < 0), logits * PENALTY, divided)
    draw = plain.again({Option.PENALTY: PENALTY})
    is_idle = draw.follows(logits) and later_draws(loop, PENALTY) == later_draws(loop, 1.0)
    if not (is_idle or draw.follows(lowered) or draw.follows(divided)):
        raise NotRun("it follows a formula of its own")
    hold_option(
        plain, Option.PENALTY, PENALTY, lowered, causes.REPETITION, {"has no effect": logits} if is_idle else {}
    )


def later_draws(loop, penalty):
    """Once it has generated tokens of its own to penalise."""
    loop.passes.borrowed.reset()
    with Scripted(loop.head, loop.script) as scripted:
        loop.loop(loop.case(), 4, {Option.PENALTY: penalty})
    return [each.tolist() for each in scripted.draws]

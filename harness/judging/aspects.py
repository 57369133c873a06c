"""What is known of a module, aspect by aspect, so that one layer that was not read does not hide all the rest."""

import textwrap
from collections.abc import Iterator, Sequence

from ..core.causes import Finding
from ..reports.report import Aspect, Outcome
from ..reports.wording import location
from ..tracing.branches import Branch, Lines

BEHAVIOUR, ARITHMETIC = "Behaviour", "Arithmetic"
BRANCHES = 4  # that are listed
# By the topic of a clause's or a cause's id. The rest is arithmetic.
TOPICS = {
    **dict.fromkeys(("call", "mask", "model", "parameters", "gradient", "dropout", "declared"), BEHAVIOUR),
    **dict.fromkeys(("precision", "shape", "condition", "patches", "window"), BEHAVIOUR),
    **{"cache": "Cache", "generation": "Generation", "sampling": "Generation", "loss": "Loss"},
}
# What a report says of a clause that holds.
WORDS = {
    "mask.the-future-is-invisible": "causal",
    "model.predictions-ignore-later-words": "causal",
    "declared.causal-hides-the-future": "causal as declared",
    "call.rows-are-independent": "rows apart",
    "mask.padding-is-invisible": "padding unseen",
    "model.extra-padding-changes-nothing": "padding unseen",
    "declared.documents-stay-apart": "documents apart",
    "mask.given-padding-is-invisible": "padding unseen",
    "mask.what-lies-past-a-length-is-invisible": "padding unseen",
    "declared.packed-equals-alone": "documents apart",
    "condition.each-has-an-effect": "each condition counts",
    "patches.come-back-where-they-were-taken": "patches in place",
    "call.eval-is-deterministic": "repeats in eval mode",
    "gradient.is-the-slope-of-the-output": "gradients",
    "gradient.checkpointing-changes-nothing": "checkpointing",
    "cache.token-by-token": "token by token",
    "cache.uneven-chunks": "in chunks",
    "cache.keeps-padding-hidden": "with padding",
    "cache.past-a-window": "on a long input",
    "generation.greedy-is-argmax": "greedy",
    "generation.beams-keep-the-best": "beams",
    "sampling.temperature-divides-logits": "temperature",
    "sampling.top-k-keeps-k": "top-k",
    "sampling.top-p-keeps-the-nucleus": "top-p",
    "sampling.min-p-keeps-the-likely": "min-p",
    "sampling.penalty-lowers-repeats": "repetition penalty",
}


def aspects(outcomes: Sequence[Outcome], findings: Sequence[Finding], facts: dict[str, list[str]]) -> Iterator[Aspect]:
    """`facts` are phrases by aspect, beyond what the clauses say."""
    for name in BEHAVIOUR, ARITHMETIC, "Cache", "Generation", "Loss":
        own = [each for each in outcomes if _aspect(each.id) == name]
        faults = [each.id for each in findings if each.severity == "fault" and _aspect(each.id) == name]
        doubts = [each.suspects or each.id.removeprefix("unchecked.") for each in findings if each.cause.blocks]
        held = [each.id for each in own if each.status == "passed"]
        said = [*dict.fromkeys(WORDS[id] for id in WORDS if id in held), *facts.get(name, [])]
        if faults or any(each.status == "failed" for each in own):
            yield Aspect(name, "fails", faults or [each.id for each in own if each.status == "failed"][:3])
        elif name in map(_aspect, doubts):
            yield Aspect(name, "in part" if said else "unchecked", said)
        elif held or (said and name == ARITHMETIC):
            yield Aspect(name, "holds" if held else "in part", said)


def never_ran(lines: Lines) -> list[Aspect]:
    said = [*map(_branch, lines.never_ran())]
    more = [f"and {len(said) - BRANCHES} more"] if len(said) > BRANCHES else []
    return [Aspect("Never ran", "", [*said[:BRANCHES], *more])] if said else []


def _branch(branch: Branch) -> str:
    span = location(branch.file, branch.first) + (f"-{branch.last}" if branch.last > branch.first else "")
    condition = textwrap.shorten(branch.condition, 60, placeholder=" ...")
    return f"{span}, under {'the `else` of ' if branch.is_else else ''}`if {condition}`"


def _aspect(id: str) -> str:
    return TOPICS.get(id.partition(".")[0], ARITHMETIC)

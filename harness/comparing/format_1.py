"""What a baseline of format 1 can and cannot tell. It was recorded by a release that looked for less."""

import re
from collections.abc import Iterator

from ..core.causes import Finding
from ..judging.description import model_card
from .differences import gone
from .result import NOT_CHECKED, Row
from .side import Side
from .snapshot import Facts

COVERAGE = (
    NOT_CHECKED,
    "A baseline of format 1 holds no long call, no call in training mode, and no cache, generation or loss. "
    "Record it again to cover those.",
)
# The faults that no recorded call need show, and that the release found wherever it could read the roles.
IN_FORMULAS = {"mask.weak-fill", "mask.pad-id", "norm.no-eps", "norm.eps-outside-root", "softmax.overflows"}
IN_BEHAVIOUR = {"dropout.before-softmax", "dropout.in-eval", "dropout.left-off", "dropout.rescaling"}
IN_BEHAVIOUR |= {"call.changes-its-input", "call.batch-of-one", "attention.equal-lengths", "parameters.unregistered"}
OPTION = re.compile(r"\d+ heads?|eps \S+|causal|(pre|post)-norm|(.* )?(ReLU|GELU)|SiLU").fullmatch


def would_have_seen(facts: Facts, side: Side, fault: Finding) -> bool:
    """Not if it shows only under other conditions, nor if a recorded finding may be its earlier name."""
    masks = side.analysis.masks
    plainly = {each.id for each in (*side.reading.findings, *(masks.findings if masks else ()))}
    looked_for = fault.id in IN_BEHAVIOUR or fault.id in IN_FORMULAS & plainly
    return facts.by_role and looked_for and not gone(facts, side)


def options(facts: Facts, side: Side) -> Iterator[Row]:
    """It holds phrases in place of traits."""
    said = [phrase for each in model_card(side.reading).values() for phrase in each.split("; ")]
    was = [each for each in facts.options if OPTION(each) and each not in said]
    now = [each for each in said if OPTION(each) and each not in facts.options]
    if was and facts.by_role:
        yield "Options", f"was {', '.join(was)}" + f"; is {', '.join(now)}" * bool(now)

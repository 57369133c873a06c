"""Where a loop is not the argmax loop over the full pass, find what it does in its place."""

from collections.abc import Iterator

import torch

from ...core.case import Case
from ...core.causes import Finding
from ...core.clause import NotRun
from . import loop_causes as causes
from .cache_blame import blame
from .cache_causes import CERTAIN, DIFFERS
from .cache_faults import step_of
from .generation import COUNT, PROMPT, Generation, first
from .listening import Attended, Listener
from .loop import Rows
from .script import Scripted


def why_not_greedy(generation: Generation, case: Case, rows: Rows, expected: Rows) -> Finding:
    passes = generation.passes
    if not passes.extends(passes.case(PROMPT), 2):
        raise NotRun("its full pass sees later positions, so the loop may be meant to differ")
    row = next(n for n, pair in enumerate(zip(rows, expected, strict=True)) if pair[0] != pair[1])
    evidence = f"after {case.x[row].tolist()} it gives {rows[row]}, and the argmax loop over the full pass"
    evidence += f" {expected[row]}. Both had the logits scrambled alike, so that a small error changes the token."
    for context, cause in ((slice(1), causes.FIRST_POSITION), (slice(-1), causes.EARLIER_POSITION)):
        if (context.stop > 0 or not generation.has_source) and rows == generation.greedy(case, len(rows[0]), context):
            return generation.fault(cause, evidence)
    if rows == generation.greedy(case, len(rows[0]), slice(-1, None)) or _forgets(generation, case, rows):
        return generation.fault(causes.FORGETS, evidence)
    fault = generation.fault(causes.NOT_GREEDY, evidence)
    blamed = list(_blamed_passes(generation, case.rows([row]), fault.evidence))
    found = next((each for each in blamed if each.places), None)
    starts_right = first(rows, 1) == first(expected, 1)
    if not (starts_right or (found.cause in CERTAIN if found else blamed)):
        raise NotRun("even its first token is not the full pass's, so it may be meant to be called otherwise")
    return found if found and found.cause is not DIFFERS else fault


def _forgets(generation: Generation, case: Case, rows: Rows) -> bool:
    """Whether it reads the prompt, and from then on the last token alone."""
    start = generation.greedy(case, 1)
    rest = generation.greedy(case.with_inputs(x=torch.tensor(start)), len(rows[0]) - 1, slice(-1, None))
    return rows == [one + others for one, others in zip(start, rest, strict=True)]


def _blamed_passes(generation: Generation, case: Case, evidence: str) -> Iterator[Finding]:
    """Its own passes, judged as a cache's steps are. A finding has no place if every attention is right."""
    passes, listener = generation.passes, Listener(generation.passes.borrowed.paths)
    steps: list[list[Attended]] = []
    passes.borrowed.reset()
    with Scripted(generation.head, generation.script, after_pass=lambda: steps.append(listener.take())), listener:
        new = generation.loop(case, COUNT)[0][:COUNT]
    if len(steps) - len(new) not in (0, 1) or not all(steps):  # not one pass for each token
        return
    for count, heard in enumerate(steps[: len(new)]):
        ids = torch.cat([case.x, torch.tensor([new[:count]], dtype=torch.long)], 1)
        yield blame(step_of(passes, passes.causal(case.with_inputs(x=ids)), heard), evidence)

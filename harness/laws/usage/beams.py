"""With no end token all beams are equally long, so no length penalty matters and beam search has one right answer."""

from dataclasses import replace

import torch

from ...core.case import Case
from ...core.causes import Cause
from ...core.usage import Trial
from .generation import Generation, first, tokens
from .loop import Option, Rows

WIDTH, STEPS = 3, 4

BEAMS = Cause(
    "generation.beam-search",
    "Beam search does not find the sequence that it defines.",
    "At each step it should keep the continuations with the largest sums of log-probabilities, and return the best.",
    "Add log-probabilities, start from one live beam, and reorder the tokens and the cache by each beam's parent.",
)


def beams(generation: Generation) -> Trial:
    name = generation.needs(Option.BEAMS)
    generation = generation.with_script(spread=8)
    case = generation.case()
    rows = first(generation.run(case, STEPS, {Option.BEAMS: WIDTH}), STEPS)
    expected = searched(generation, case, len(rows[0]))
    evidence = f"with {name}={WIDTH} it gives {rows}, and a search over the full pass {expected}."
    fault = None if rows == expected else generation.fault(BEAMS, evidence)
    return replace(tokens(rows, expected, fault), passed=(name,))


def searched(generation: Generation, case: Case, steps: int) -> Rows:
    batch = len(case.x)
    case = case.rows([row for row in range(batch) for _ in range(WIDTH)])
    ids = case.x.view(batch, WIDTH, -1)
    scores = torch.tensor([0] + [-torch.inf] * (WIDTH - 1)).repeat(batch, 1)  # or every beam would be the same
    for _ in range(steps):
        logits = generation.logits(case.with_inputs(x=ids.flatten(0, 1))).view(batch, WIDTH, -1)
        scores, best = (scores[..., None] + logits).flatten(1).topk(WIDTH)
        parents, words = best // logits.shape[-1], best % logits.shape[-1]
        ids = torch.cat([ids[torch.arange(batch)[:, None], parents], words[..., None]], -1)
    return ids[:, 0, case.sizes.length :].tolist()

"""A port with more words than its original must not predict the further ones."""

from collections.abc import Iterator
from dataclasses import replace

from . import calls, roles
from .comparison import Comparison
from .matching import value_of
from .resizing import Common
from .result import Difference
from .side import Side
from .snapshot import Snapshot

NEVER = -1e4  # a bias that no logit overcomes, and that float16 holds
NEGLIGIBLE = 1e-4  # of a prediction's probability


def fill_further_rows(side: Side, snapshot: Snapshot, common: Common) -> None:
    """A further word gets the mean of the others, so its logit is the mean logit. Zero could be the largest."""
    for key, slot in ((key, side.roles[key]) for key in common.rows if side.roles):
        rows = value_of(snapshot.weights[key]).squeeze()
        if roles.is_head(key) and rows.ndim == 1:
            row = rows.new_tensor(NEVER)
        else:
            row = rows.double().mean(0) if roles.is_head(key) or roles.is_words(key) else rows.new_zeros(())
        slot.write(row.expand(slot.read().squeeze().shape).reshape(slot.shape))


def further_words(comparison: Comparison) -> Iterator[Difference]:
    """With the weights that the port holds now."""
    trial = comparison.snapshot.plain
    if not trial.logits or trial.headless:
        return
    logits = calls.run(comparison.side, replace(trial, logits=0), {})["output"]
    share = float(logits.softmax(-1)[..., trial.logits :].sum(-1).max())
    if share > NEGLIGIBLE:
        said = f"Its {logits.shape[-1] - trial.logits:,} further words take up to {share:.2%} of a prediction."
        fix = f"Give it {trial.logits:,} words, give its head a bias, or return `logits[..., :{trial.logits}]`."
        yield Difference("further words", f"{said} {fix}")

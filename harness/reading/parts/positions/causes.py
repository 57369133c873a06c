"""The ways in which a table of positions fails to reach the words."""

from ....core.causes import Cause, design

BLIND = "Each word should get the row of its own place in the sentence."

BY_ROW = Cause(
    "positions.by-batch-row",
    "Positions are indexed by batch row: all words of a sentence get the same one, so word order is invisible.",
    BLIND,
    "Slice the table along the axis that attention runs on: for [batch, length, width], add `pe[: x.size(1)]`.",
)
CONSTANT = Cause(
    "positions.constant",
    "Every word gets the same row of the table.",
    BLIND,
    "Add a slice of the table, `pe[:length]`.",
    local=True,
)
MISSING = Cause(
    "positions.missing",
    "No positions are added to {the words}, so attention cannot see word order.",
    BLIND,
    "Add a positional encoding to the embeddings, and use the sum.",
    local=True,
)
COMBINED = Cause(
    "positions.not-added",
    "The table {replaces or multiplies the words}.",
    "It should be added to them.",
    "Return x + pe[:length].",
    explains=("parameters.unused", "gradient.detached"),
    local=True,
)
INPUT_SCALE = Cause(
    "positions.input-scale",
    "The words are multiplied by {the width itself} before positions are added.",
    "They should be left alone, or multiplied by sqrt(width) once.",
    "Correct the factor.",
    local=True,
)
NUMBERING = Cause(
    "positions.numbering",
    "The words get the table's rows {in another order than their places}.",
    BLIND,
    "Number the words with `torch.arange(length)`.",
)
LEARNED = Cause(
    "positions.learned",
    "The positions are learned, so there is no formula to compare them with.",
    "Each place gets a vector of its own, which is all that is needed.",
    "Nothing to change.",
    "variant",
)
OTHER_SCALE = design("positions.other-input-scale", "The words are multiplied by {a constant of the model's own}.")
LEFT_BEHIND = Cause(
    "positions.plain-attribute",
    "The table {of positions} is a plain attribute, which `to()` does not move.",
    "As a buffer it would follow the module to another device or type.",
    "Use `register_buffer`.",
    "note",
)

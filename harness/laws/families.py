"""The causes of the laws on conditions, given masks and patches."""

from ..core.causes import Cause

NO_EFFECT = Cause(
    "condition.unused",
    "{A condition} has no effect on any output.",
    "Each timestep, label or text should shape the output of its own row.",
    "Embed it, and pass the result to the layers.",
)
PADDING_SEEN = Cause(
    "mask.given-padding-seen",
    "What {a mask} marks as padding still reaches the output.",
    "Padding should change nothing.",
    "Pass the mask to each attention that reads that input, and zero the padding before a convolution or a norm.",
)
PATCHES_MOVED = Cause(
    "layout.patches-moved",
    "A patch of the input comes back at another place of the output.",
    "Each patch should be put back where it was taken from.",
    "Undo the cut in reverse: [rows, columns, p, q] must become [rows, p, columns, q] before it is reshaped.",
)
STREAMS_MIXED_UP = Cause(
    "attention.streams-mixed-up",
    "In the attention over two streams, positions get the values or the results of others.",
    "Queries, keys and values should be joined in one order, and the result cut where they were joined.",
    "Use the same order of the streams in each `cat`, and in the split that follows.",
)

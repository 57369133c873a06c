"""The ways in which stages are wrongly connected."""

from ...core.causes import Cause, design

BLOCK = "Each block should be x = norm(x + f(x)), or x = x + f(norm(x))."
IDLE = ("parameters.unused",)

RESIDUAL_MISSING = Cause(
    "wiring.residual-missing",
    "The {sublayer} has no residual connection.",
    BLOCK,
    "Add the block's input to the sublayer's output.",
    local=True,
)
FROM_NORMALISED = Cause(
    "wiring.residual-from-normalised",
    "The residual connection of the {sublayer} carries the normalised input.",
    "With the norm first, it should carry the input itself: x = x + f(norm(x)).",
    "Keep norm(x) in a variable of its own instead of overwriting x.",
    local=True,
)
RESIDUAL_STALE = Cause(
    "wiring.residual-stale",
    "The residual connection of the {sublayer} carries an earlier value than the previous block's result.",
    BLOCK,
    "Take the residual anew at the start of every block.",
    local=True,
)
RESIDUAL_SCALED = Cause(
    "wiring.residual-scaled",
    "The residual sum is {not x + f(x), as when the input is added twice}.",
    "It should be x + f(x).",
    "Add the input and the sublayer's output once each; the sublayer may already add its input.",
    local=True,
)
NORM_MISSING = Cause(
    "wiring.norm-missing",
    "The {sublayer} has no norm, or the norm's result is not used.",
    BLOCK,
    "Call the norm and pass its result on.",
    explains=IDLE,
    local=True,
)
NORM_ON_BRANCH = design(
    "wiring.norm-before-residual", "The norm falls on the output of the {sublayer}: x + norm(f(x))."
)
SANDWICH = design("wiring.sandwich", "The {sublayer} has a norm before it and another on its output.")
MULTIPLIED = design("wiring.multiplier", "The residual sum is {weighted by constants}.")
NORM_SPARED = design("wiring.first-norm-spared", "The first sublayer has no norm of its own, after the input's norm.")
CROSS_SPARED = design("wiring.cross-norm-spared", "The other norms are modulated, and cross-attention has none.")
ONE_INPUT = design("wiring.one-input", "An encoder and a decoder both read the same input.")
NORM_ORDER = Cause(
    "wiring.norm-order",
    "The norm comes first in some blocks and last in others.",
    BLOCK,
    "Use one order in every block.",
    local=True,
)
NORM_REPEATED = Cause(
    "wiring.norm-repeated",
    "One norm is applied more than once, in addition to the others.",
    "Each block should have one norm, and a final norm should run once, after the last layer.",
    "Remove the extra call, or move it out of the loop.",
    explains=("parameters.shared",),
    local=True,
)
READS_EARLY = Cause(
    "wiring.stale-input",
    "The {sublayer} reads an earlier value than the previous block's result.",
    BLOCK,
    "Pass each block the result of the one before it.",
    explains=IDLE,
    local=True,
)
QUERY_EARLY = Cause(
    "wiring.cross-query-too-early",
    "The cross-attention's query is taken before the self-attention block has finished.",
    "It should be that block's result.",
    "Pass the self-attention block's result as the query.",
    explains=IDLE,
    local=True,
)
UNCHAINED = Cause(
    "wiring.layers-not-chained",
    "Every layer reads the stack's input, so only the last one counts.",
    "Each layer should read the output of the one before it.",
    "In the loop, assign to the variable that is passed in: x = layer(x).",
    explains=(*IDLE, "wiring.result-unused", "wiring.residual-stale", "wiring.norm-missing"),
    local=True,
)
DISCARDED = Cause(
    "wiring.result-unused",
    "The {sublayer} is computed, and its result is thrown away.",
    BLOCK,
    "Assign the result and pass it on.",
    explains=IDLE,
    local=True,
)
PARALLEL = design("wiring.parallel", "Attention and feed-forward run side by side on the same input.")
BRANCHES = design("wiring.branches", "Several sublayers of one sort run side by side on the same input.")
MACARON = design("wiring.macaron", "A feed-forward stands before the attention, and another after it.")
ORDER = Cause(
    "wiring.order",
    "The sublayers run in the order {of another design}.",
    "Self-attention should come first, then cross-attention if there is one, then the feed-forward.",
    "Reorder the blocks.",
    local=True,
)
WRONG_INPUT = Cause(
    "wiring.attention-inputs",
    "{An attention takes its queries, keys or values from the wrong tensor}.",
    "Queries should come from the sequence that asks; keys and values both from the sequence that is attended to.",
    "Pass each projection its own input.",
    explains=("attention.equal-lengths", "mask.ignored", "unchecked.mask"),
)
MEMORY_UNREAD = Cause(
    "wiring.memory-unread",
    "The decoder does not read the encoder's output: {it attends to something else}.",
    "Cross-attention should take its keys and values from the encoder's final output.",
    "Pass the encoder's result to the decoder, and use it as key and value.",
    explains=(*IDLE, "mask.ignored", "unchecked.mask", "wiring.result-unused", "wiring.norm-missing"),
)
STRAY_ACTIVATION = Cause(
    "wiring.stray-activation",
    "An activation, {such as ReLU}, acts outside the feed-forward's two projections.",
    "The only activation should stand between them: W2 activation(W1 x + b1) + b2.",
    "Move it between the two projections, or remove it.",
    explains=("feedforward.no-activation",),
)
SCRAMBLED = Cause(
    "layout.reshape",
    "A reshape from {one shape to another} stands where a transpose is needed, so rows or positions are mixed.",
    "Every vector should stay with its row and its position.",
    "Use `transpose` or `permute` to exchange axes.",
    explains=("unexplained", "unchecked.unreadable", "mask.ignored", "unchecked.mask", "positions.numbering"),
)
MISPLACED = Cause(
    "layout.not-put-back",
    "Vectors are rolled or cut into windows, and do not come back to their own positions.",
    "Each position should get its own result.",
    "Undo each step in reverse: merge the windows as they were cut, then roll by the opposite shift.",
    explains=("unexplained", "unchecked.unreadable", "mask.window-joins-edges"),
)

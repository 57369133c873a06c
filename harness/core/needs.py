"""What a clause may ask of a subject."""

from enum import Enum


class Need(Enum):
    """What a clause asks of a subject. Each value finishes the sentence "Not run: it needs ..."."""

    ROLES = "every weight's role"
    TORCH = "a design that torch.nn can express"
    BARE = "four square projections with no norm or residual around them"
    MEMORY = "a second input to attend to"
    PADDING = "a padding mask"
    PAIRS = "a query-by-key mask"
    CAUSAL = "a causal mask, built in or passed"
    UNORDERED = "attention with no built-in mask or positions"
    ANY_LENGTH = "inputs of any length"
    WEIGHTS = "attention weights on request"
    SINUSOID = "a sinusoidal table"
    EACH_POSITION = "an output at every position"
    FLOAT64 = "arithmetic that stays in float64"
    CONTRACT = "a declared contract, such as a dropout rate or mask types"
    WRITABLE = "weights that are parameters, not computed from them"
    ROTARY = "rotary positions"
    GROUPS = "query heads that share keys"
    WINDOW = "a window"
    EXPERTS = "routed experts"
    CACHE = "a cache"
    GENERATION = "a generation loop"
    LOSS = "a loss"
